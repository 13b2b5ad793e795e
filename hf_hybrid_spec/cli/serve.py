"""`hf-hybrid-spec serve`. Whatever can be checked is, before any weights are read."""

import os
from argparse import Namespace

from hf_hybrid_spec.cli.loading import check_companion, load_generator
from hf_hybrid_spec.cli.main import KEY_VARIABLE
from hf_hybrid_spec.storage.extras import import_extra
from hf_hybrid_spec.target.loading import load_config, load_tokenizer


def run(arguments: Namespace) -> int:
    for library in "fastapi", "httpx", "llguidance", "prometheus_client", "uvicorn":
        import_extra(library, "serve")
    from hf_hybrid_spec.serving.app import Server
    from hf_hybrid_spec.serving.fetching import MediaAccess
    from hf_hybrid_spec.serving.served import Served
    from hf_hybrid_spec.serving.worker import Worker

    key = os.environ.get(KEY_VARIABLE) if arguments.api_key is None else arguments.api_key
    if key is not None and not (key := key.strip()):
        raise ValueError(f"The key in --api-key or {KEY_VARIABLE} is empty.")
    access = MediaAccess(arguments.allow_media)
    tokenizer, _ = load_tokenizer(arguments.model), load_config(arguments.model)
    check_companion(arguments)
    generator = load_generator(arguments, tokenizer)
    served = Served(arguments.model, tokenizer, arguments.dtype, arguments.device)
    worker = Worker(served, generator, arguments.parallel)
    try:
        Server(served, worker, key, access, host=arguments.host, port=arguments.port).run()
    finally:
        worker.join()
    if worker.failure is not None:
        raise worker.failure
    return 0
