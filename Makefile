# `make demo` and `make test` do all their own set-up: system packages, .venv and the build.

# JAX needs Python 3.12, so that is taken where it is on the path or in pyenv. With 3.11 its tests are skipped.
PYTHON ?= $(shell PYENV_VERSION=3.12 python3.12 -c 'import sys; print(sys.executable)' 2>/dev/null || echo python3)
JOBS ?= $(shell nproc)
VENV := .venv/bin
SYSTEM_PACKAGES := g++ clang cmake ninja-build libfmt-dev nlohmann-json3-dev libcli11-dev libseccomp-dev libsqlite3-dev \
                   libcpp-httplib-dev libssl-dev zlib1g-dev libbrotli-dev libcurl4-openssl-dev libgit2-dev \
                   pkg-config python3-dev python3-venv
TEST_PACKAGES := libgtest-dev libgmock-dev librapidcheck-dev git iproute2 openssl chromium chromium-driver
LINT_PACKAGES := clang-format clang-tidy
# Clang gains more from precompiled headers, and so builds in less than half the time.
CONFIGURE := cmake -B build -G Ninja -DCMAKE_CXX_COMPILER=clang++
CPP_FILES = $(shell find cmake src tests -name '*.cpp' -o -name '*.h' -o -name '*.cuh' -o -name '*.inc')

# Installs those of the Debian packages $(1) that are missing.
define install_packages
@missing=$$(for package in $(1); do dpkg-query -W -f='$${Status}' $$package 2>/dev/null | grep -q 'ok installed' || echo $$package; done); \
if [ -n "$$missing" ]; then \
  echo "Installing" $$missing; sudo=$$([ "$$(id -u)" = 0 ] || echo sudo); \
  $$sudo apt-get update -qq && $$sudo env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends $$missing; \
fi
endef

.PHONY: demo test build lint wheel packages clean

demo: build
	$(VENV)/kernelwright optimize examples/linear_relu.py -o build/demo.py --explain
	@echo; cat build/demo.py

test: .venv/.tools
	$(call install_packages,$(TEST_PACKAGES))
	$(CONFIGURE) -DKERNELWRIGHT_TESTS=ON
	cmake --build build -j $(JOBS)
	ctest --test-dir build -j $(JOBS) --output-on-failure
	$(VENV)/pytest -n $(JOBS)

build: .venv/.runtime
	$(CONFIGURE)
	cmake --build build -j $(JOBS) --target _core _native

# Needs the compile commands that `make test` leaves.
lint: .venv/.tools
	$(call install_packages,$(LINT_PACKAGES))
	clang-format --dry-run --Werror $(CPP_FILES)
	.ci/type-names
	$(VENV)/ruff check
	$(VENV)/ruff format --check
	$(VENV)/mypy
	printf '%s\n' $(filter %.cpp,$(CPP_FILES)) | xargs -P $(JOBS) -n 1 clang-tidy -p build --quiet

# cmake/wheel_backend.py fetches its compiler and libraries.
wheel: .venv/.runtime
	$(VENV)/pip wheel --no-deps --wheel-dir dist .

packages:
	$(call install_packages,$(SYSTEM_PACKAGES))

# The dependencies, and a `kernelwright` command that runs the working tree.
.venv/.runtime: pyproject.toml | packages
	test -x $(VENV)/python || $(PYTHON) -m venv .venv
	$(VENV)/pip install --quiet 'pip>=25.1'
	$(VENV)/pip install --quiet --group runtime
	printf '#!/bin/sh\nPYTHONPATH="%s/python" exec "%s/python" -P -m kernelwright "$$@"\n' '$(CURDIR)' '$(CURDIR)/$(VENV)' > $(VENV)/kernelwright
	chmod +x $(VENV)/kernelwright
	touch $@

.venv/.tools: .venv/.runtime
	$(VENV)/pip install --quiet --group tools
	touch $@

clean:
	rm -rf build dist python/kernelwright/*.so python/kernelwright/worker/*.so
