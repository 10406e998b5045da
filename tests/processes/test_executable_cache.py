"""The SDK's first process compiles under the lock of the executable cache, so nothing may wait for the others then."""

from launching import CNN, as_open_mpi_would


def test_two_processes_compile_with_an_executable_cache(tmp_path):
    settings = [*CNN, "max_steps=1", "ipu.strict=true", "ipu.executable_cache=cache", "hydra.run.dir=run"]
    with as_open_mpi_would(2, "-m", "ipu_core", "train", *settings, cwd=tmp_path) as processes:
        processes.expect(0, 0)
