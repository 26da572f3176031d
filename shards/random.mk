# Seeded random models: 2,000 in float, in two halves, and 500 in int8.
SHARDS += random-1 random-2 random-int8

# 3,000 seeded random programs, in thirds. The second runs on the newest Python, and needs micromamba on the path.
SHARDS += programs-1 programs-2 programs-3

.venv-newest-python/bin/python:
	micromamba create --yes --quiet --prefix $(CURDIR)/.venv-newest-python --channel conda-forge python=3.14

suite-programs-2: .venv-newest-python/bin/python
	$(MAKE) .venv-newest/installed VENV=.venv-newest PYTHON=$<
	OMP_NUM_THREADS=1 .venv-newest/bin/pytest -n 2 -m "full(shard='programs-2')" tests/models/test_random_programs.py
