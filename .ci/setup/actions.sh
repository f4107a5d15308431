# For the tests of JavaScript actions: both versions of Node, and the toolkit that actions are built on.
export MAMBA_ROOT_PREFIX="$PWD/.tools/mamba"
for major in 20 24; do
    [ -x ".tools/node-$major/bin/node" ] || micromamba create -q -y -p "$PWD/.tools/node-$major" -c conda-forge "nodejs=$major"
done
export PATH="$PWD/.tools/node-24/bin:$PATH"
if [ ! -e .tools/toolkit/node_modules/bundled ]; then
    npm install --prefix .tools/toolkit --loglevel error \
        --no-package-lock --no-audit --no-fund --ignore-scripts @actions/artifact@6 @actions/cache@6 @actions/core@3 \
        minimatch@10 esbuild@0.25
    # Published actions bundle the toolkit too, since its many files take most of a second to load.
    env -C .tools/toolkit/node_modules .bin/esbuild --bundle --platform=node --log-level=error --outdir=bundled \
        core=@actions/core cache=@actions/cache artifact=@actions/artifact
fi

# For the tests of setup-python and setup-uv: a second Python, unless pyenv has it, and a second uv.
if ! ls "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.10.*/bin/python3.10 .tools/python-3.10/bin/python3.10 2>/dev/null | grep -q .; then
    micromamba create -q -y -p "$PWD/.tools/python-3.10" -c conda-forge python=3.10
fi
if ! ls .tools/uv-wheels/uv-0.7.22-*.whl >/dev/null 2>&1; then
    python3 -m pip download -q --no-deps --only-binary=:all: --dest .tools/uv-wheels uv==0.7.22
fi
