# GitHub's description of its REST API, which the tests hold their stand-in for GitHub to.
export PATH="$PATH:$PWD/.tools/node-24/bin" # for npm, which actions.sh installs
version=24.0.0
if [ ! -s ".tools/github-openapi-$version.json" ]; then
    mkdir -p .tools
    scratch=$(mktemp -d .tools/github.XXXXXX)
    npm pack --silent --pack-destination "$scratch" "@octokit/openapi@$version" >/dev/null
    tar -xzf "$scratch"/*.tgz -C "$scratch" --occurrence package/generated/api.github.com.json
    mv "$scratch/package/generated/api.github.com.json" ".tools/github-openapi-$version.json"
    rm -r "$scratch"
fi

# Webhooks that GitHub really sent, and its command, which workflows call.
examples=7.6.1
if [ ! -s ".tools/github-webhooks-$examples.json" ]; then
    scratch=$(mktemp -d .tools/github.XXXXXX)
    npm pack --silent --pack-destination "$scratch" "@octokit/webhooks-examples@$examples" >/dev/null
    tar -xzf "$scratch"/*.tgz -C "$scratch" --occurrence package/api.github.com/index.json
    mv "$scratch/package/api.github.com/index.json" ".tools/github-webhooks-$examples.json"
    rm -r "$scratch"
fi
