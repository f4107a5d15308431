# Vast.ai's own SDK, which the tests hold their stand-in for the service to. Its pins clash with ours, so it lives apart.
# It needs the uv of .venv, which scripts/test makes.
version=1.9.1
if [ ! -e ".tools/vastai-$version/complete" ]; then
    python3 -m venv --clear --without-pip ".tools/vastai-$version"
    .venv/bin/uv pip install --quiet --no-cache --python ".tools/vastai-$version" "vastai==$version"
    touch ".tools/vastai-$version/complete"
fi
