"""A parameter server, with no lighthouse. Each worker has a group of two with the server, so its
death is an error in one thread there, and nothing to the other workers.

python examples/pytorch/parameter_server.py server &
python examples/pytorch/parameter_server.py worker     # As many as you like, at any time.
"""

import argparse
import itertools
import threading
from datetime import timedelta

import torch
import torch.distributed as dist
from language_model import Transformer, read_text
from torch.nn.utils import parameters_to_vector, vector_to_parameters

import stayline

SERVER, WORKER = 0, 1


def connect(host: str, port: int, session: int, rank: int) -> stayline.ProcessGroupGloo:
    group = stayline.ProcessGroupGloo(timedelta(minutes=1))
    group.configure(f"{host}:{port}/session-{session}", "", rank, 2)
    return group


def serve(host: str, port: int, steps: int) -> None:
    store = dist.TCPStore(host, port, is_master=True, wait_for_workers=False)
    print(f"serving on port {store.port}", flush=True)
    model = Transformer()
    weights = parameters_to_vector(model.parameters()).detach()
    optimizer = torch.optim.AdamW([weights], 0.003)
    lock, done, updates = threading.Lock(), threading.Event(), itertools.count(1)

    def attend(session: int) -> None:
        try:
            group = connect(host, store.port, session, SERVER)
            print(f"worker {session} has joined", flush=True)
            gradient = torch.empty_like(weights)
            while not done.is_set():
                with lock:
                    snapshot = weights.clone()
                group.broadcast_one(snapshot, SERVER).wait()
                group.broadcast_one(gradient, WORKER).wait()
                with lock:
                    weights.grad = gradient
                    optimizer.step()
                    if next(updates) == steps:
                        done.set()
        except stayline.StaylineError as error:
            print(f"worker {session} is gone: {error}", flush=True)

    sessions: list[threading.Thread] = []
    while not done.wait(0.1):
        for session in range(len(sessions) + 1, store.add("sessions", 0) + 1):
            sessions.append(threading.Thread(target=attend, args=[session]))
            sessions[-1].start()
    for thread in sessions:
        thread.join()
    vector_to_parameters(weights, model.parameters())
    print(f"validation loss {model(read_text()[1]).item():.3f}")


def work(host: str, port: int) -> None:
    model, (train, _) = Transformer(), read_text()
    weights = parameters_to_vector(model.parameters()).detach()
    vector_to_parameters(weights, model.parameters())  # The parameters are views of it now.
    session = dist.TCPStore(host, port).add("sessions", 1)
    group = connect(host, port, session, WORKER)
    torch.manual_seed(session)
    try:
        while True:
            group.broadcast_one(weights, SERVER).wait()
            loss = model(train[torch.randint(len(train), [16])])
            gradient = parameters_to_vector(torch.autograd.grad(loss, list(model.parameters())))
            group.broadcast_one(gradient, WORKER).wait()
    except stayline.PeerLostError:
        print("the server has closed the session")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("role", choices=["server", "worker"])
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=29520)
    parser.add_argument("--steps", type=int, default=2000)
    args = parser.parse_args()
    if args.role == "server":
        serve(args.host, args.port, args.steps)
    else:
        work(args.host, args.port)


if __name__ == "__main__":
    main()
