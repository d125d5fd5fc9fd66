# The headers have plain // comments. This marks them as documentation, for Doxygen alone.

# The comment that opens a header is about the file.
1s|^//|/// @file\n///|
# One that closes a namespace or speaks to a tool is about nothing.
/\/\/ (namespace|NOLINT|IWYU|STAYLINE_)/b
# Four spaces set off an example.
s|^( *)//   |\1///      |
t
s|^( *)//( \|$)|\1///\2|
t
s|([;,])  +// |\1 ///< |
