// Package sdk holds tests of real API clients, unchanged, over weir. Each wires
// its client as docs/sdks.md does, to a fake server on virtual time.
package sdk
