// Package doctest checks that every Go block in README.md and docs/ compiles.
//
// A block is a sequence of statements, or of top-level declarations if its code
// starts with func or type. It has no imports, may return an error, and may
// leave variables unused. It may use ctx, req, resp, client, transport and rdb
// without declaring them.
//
// Run it with -count=1, since the test cache does not see files outside the module.
package doctest
