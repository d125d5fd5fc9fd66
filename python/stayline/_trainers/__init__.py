"""What the adapters for Lightning, transformers and Accelerate share.

Each trainer is made to believe that it runs in one process. Only the batches of a step, and of a
validation, are shared out. What those leave behind, such as logged values, is gathered with the
gradients, and played back on every replica once the step has committed. So all replicas go through
the rest of the trainer's loop alike, and any of them can take over its files.
"""
