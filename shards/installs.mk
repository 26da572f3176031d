# Unpinned installs on each Python, and beside each older torch and JAX. They need micromamba on the path.
SHARDS += pythons-1 pythons-2 torches

suite-pythons-1: INSTALLS := python-3.11 python-3.12
suite-pythons-2: INSTALLS := python-3.13 python-3.14
suite-torches: INSTALLS := torch-2.13 torch-2.14 torch-2.15
test-newest: INSTALLS := python-3.14

suite-pythons-1 suite-pythons-2 suite-torches test-newest: $(VENV)/installed
	$(BIN)/python scripts/check_install.py $(INSTALLS)

# Windows' Python and wheels, under Wine.
SHARDS += windows
WINDOWS_TESTS := tests/test_smoke.py tests/runtime tests/cli/test_commands.py tests/converter/test_proofs.py \
	tests/data/test_audio.py

.venv-windows/python: $(VENV)/installed
	scripts/windows_python.sh .venv-windows $(BIN)/uv

suite-windows: .venv-windows/python
	.venv-windows/python -m pytest -q -p no:cacheprovider -m "not full and not posix" $(WINDOWS_TESTS)
