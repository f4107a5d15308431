# For the tests of Compose in a step, and the Pythons that JAX's workflow names.
export MAMBA_ROOT_PREFIX="$PWD/.tools/mamba" # as in the other scripts, since each root fetches its own index
[ -x .tools/compose/bin/docker-compose ] ||
    micromamba create --quiet --yes --prefix "$PWD/.tools/compose" --channel conda-forge 'docker-compose>=2,<3'
for version in 3.10 3.11 3.12; do
    ls -d "${PYENV_ROOT:-$HOME/.pyenv}/versions/$version".* >/dev/null 2>&1 || [ -d ".tools/python-$version" ] ||
        micromamba create --quiet --yes --prefix "$PWD/.tools/python-$version" --channel conda-forge "python=$version"
done
