# GitHub's own runner, which the tests compare Stoker with, and run Stoker's hooks in.
[ -x .tools/actions-runner/lib/actions-runner/bin/Runner.Listener ] ||
    micromamba create -q -y -r "$PWD/.tools/mamba" -p "$PWD/.tools/actions-runner" -c conda-forge actions-runner=2.324.0
