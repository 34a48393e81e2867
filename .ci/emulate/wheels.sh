# Sourced by the launchers beside it.

JAX="jax==0.10.*"  # the newest for Python 3.11

pip_install() {
    "${PYTHON:-python3}" -m pip install --quiet --no-compile --no-warn-conflicts --only-binary=:all: "$@"
}

# install_wheels FOLDER [pip's options, and more packages]: with heedful's dependencies, as pyproject.toml lists them.
install_wheels() {
    local listing='print(*tomllib.load(sys.stdin.buffer)["project"]["dependencies"], sep="\n")'
    "${PYTHON:-python3}" -c "import sys, tomllib; $listing" <"$project/pyproject.toml" >requirements.txt
    pip_install --requirement requirements.txt --target "$@"
}
