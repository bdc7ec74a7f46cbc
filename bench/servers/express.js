// Usage: node express.js PORT LIMIT WINDOW_MS
// Serves /MODE/ANYTHING. Each path has its own quota, stated in the mode's headers.
const express = require("express");
const { rateLimit } = require("express-rate-limit");

const [port, limit, windowMs] = process.argv.slice(2).map(Number);
const app = express();
for (const mode of ["legacy", "draft-6", "draft-7", "draft-8"]) {
  const limiter = rateLimit({
    limit,
    windowMs,
    legacyHeaders: mode === "legacy",
    standardHeaders: mode !== "legacy" && mode,
    keyGenerator: (req) => req.path,
  });
  app.use(`/${mode}`, limiter, (req, res) => res.send("ok"));
}
app.listen(port, "127.0.0.1");
