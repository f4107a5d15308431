# A job on the host whose service never becomes healthy.
job:
  services:
    web: {image: stoker-test/parity-service, options: --health-cmd false --health-interval 10ms --health-retries 1}
behaviours:
  clean-up steps run after a service has failed to start:
    - {run: 'echo "@@ default"'}
    - {run: 'echo "@@ failure ${{ job.status }}"', if: failure()}
