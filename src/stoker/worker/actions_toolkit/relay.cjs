// Runs in a job's container, and joins a port on its loopback to the socket on which the job's services listen.
// The first process prints the port and ends. The second lasts as long as the container.
const path = require("path").join(__dirname, "socket");

if (process.send) {
  const net = require("net");
  process.title = "stoker-relay"; // so that a step's `pkill node` leaves it alone
  // Each piece is a new buffer, and Node would let tens of MiB of them pile up.
  let pieces = 0;
  const collect = () => ++pieces % 32 || gc({ type: "minor" });
  const server = net.createServer({ allowHalfOpen: true, noDelay: true }, (near) => {
    const far = net.connect({ path, allowHalfOpen: true });
    near.on("error", () => far.destroy()).on("data", collect).pipe(far);
    far.on("error", () => near.destroy()).on("data", collect).pipe(near);
  });
  server.listen(0, "127.0.0.1", () => process.send(server.address().port));
} else {
  require("child_process")
    .fork(__filename, { detached: true, execArgv: ["--expose-gc"], stdio: ["ignore", "ignore", "ignore", "ipc"] })
    .on("message", (port) => process.stdout.write(`port ${port}\n`, () => process.exit()));
}
