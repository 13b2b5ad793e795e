"""`hf-hybrid-spec serve`. Whatever can be checked is, before any weights are read."""

import os
from argparse import Namespace
from contextlib import ExitStack

from hf_hybrid_spec.cli.loading import check_companion, load_generator
from hf_hybrid_spec.cli.main import KEY_VARIABLE
from hf_hybrid_spec.storage.extras import import_extra
from hf_hybrid_spec.target.loading import ADAPTER_CONFIG, load_config, load_tokenizer, stored_config


def run(arguments: Namespace) -> int:
    for library in "fastapi", "httpx", "llguidance", "prometheus_client", "uvicorn":
        import_extra(library, "serve")
    from hf_hybrid_spec.serving.app import Server
    from hf_hybrid_spec.serving.fetching import MediaAccess
    from hf_hybrid_spec.serving.lanes import Lane
    from hf_hybrid_spec.serving.served import Served
    from hf_hybrid_spec.serving.worker import Worker

    key = os.environ.get(KEY_VARIABLE) if arguments.api_key is None else arguments.api_key
    if key is not None and not (key := key.strip()):
        raise ValueError(f"The key in --api-key or {KEY_VARIABLE} is empty.")
    access = MediaAccess(arguments.allow_media)
    tokenizer, _ = load_tokenizer(arguments.model), load_config(arguments.model)
    name = arguments.served_model_name or arguments.model
    _check_adapters(name, arguments.adapter)
    check_companion(arguments)
    generator = load_generator(arguments, tokenizer)
    served = Served(arguments.model, tokenizer, arguments.dtype, arguments.device)
    served.name = name
    with ExitStack() as stack:
        worker = Worker(served, generator, arguments.parallel)
        stack.callback(worker.join)
        adapters = []
        for adapter in arguments.adapter:
            adapted = served.with_adapter(*adapter)
            adapters.append(Lane(adapted, Worker(adapted, generator, arguments.parallel, worker)))
            stack.callback(adapters[-1].worker.join)
        address = {"host": arguments.host, "port": arguments.port}
        Server(served, worker, key, access, adapters, **address).run()
    for each in worker, *(lane.worker for lane in adapters):
        if each.failure is not None:
            raise each.failure
    return 0


def _check_adapters(model_name: str, adapters: list[tuple[str, str]]) -> None:
    names = [model_name, *(name for name, _ in adapters)]
    for name, folder in adapters:
        if names.count(name) > 1:
            raise ValueError(f"--adapter: the name {name!r} is given to more than one model.")
        if not stored_config(folder, ADAPTER_CONFIG):
            raise ValueError(f"--adapter: {folder} has no {ADAPTER_CONFIG}.")
