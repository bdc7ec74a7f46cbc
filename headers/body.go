package headers

import (
	"bytes"
	"net/http"
	"time"
)

// A verdict is what a body says about a refusal. The greatest found wins,
// since a specific code often comes with a general message.
type verdict uint8

const (
	slowDown verdict = iota + 1 // a limit that passes
	locked                      // the object is busy
	capped                      // a limit that doesn't pass
)

type bodyFacts struct {
	verdict   verdict
	wait      wait          // stated in the body
	customary time.Duration // see phrase.wait
}

// readBody searches an error body for phrases. It doesn't decode JSON, since a
// prefix is seldom a whole document and every vendor nests its code elsewhere.
func readBody(status int, body []byte, c *clock) bodyFacts {
	var facts bodyFacts
	if status != http.StatusBadRequest && status != http.StatusForbidden && status != http.StatusTooManyRequests {
		return facts
	}
	body = body[:min(len(body), maxBodyLen)]
	for i := range body {
		if startsWord(body, i) {
			facts.readWord(body[i:], c)
		}
	}
	return facts
}

// readWord notes any phrase that text begins with.
func (f *bodyFacts) readWord(text []byte, c *clock) {
	first := lower(text[0])
	for i := range phrases {
		p := &phrases[i]
		if p.text[0] != first {
			continue
		}
		if rest, ok := cutPhrase(text, p.text); ok && string(valueAfter(rest)) != "false" {
			f.verdict, f.customary = max(f.verdict, p.verdict), max(f.customary, p.wait)
		}
	}
	for _, key := range waitKeys {
		if rest, ok := cutPhrase(text, key.text); ok {
			if d, _, ok := c.until(string(valueAfter(rest)), key.unit); ok {
				f.wait.atLeast(d)
			}
		}
	}
}

// startsWord reports whether a word begins at text[i], camelCase included.
func startsWord(text []byte, i int) bool {
	return isLetter(text[i]) && (i == 0 || !isLetter(text[i-1]) || isUpper(text[i]) && !isUpper(text[i-1]))
}

// cutPhrase takes phrase off the front of text, whether it is spelled
// "rate limited", "RATE_LIMITED" or "rateLimited".
func cutPhrase(text []byte, phrase string) (rest []byte, ok bool) {
	for i := range len(phrase) {
		if len(text) > 0 && (text[0] == ' ' || text[0] == '_' || text[0] == '-') {
			text = text[1:]
		}
		if len(text) == 0 || lower(text[0]) != phrase[i] {
			return nil, false
		}
		text = text[1:]
	}
	return text, true
}

// valueAfter returns the JSON value of the key that ends where text begins, or
// nil. A value that runs into the end of the prefix may be cut short, and is
// not returned.
func valueAfter(text []byte) []byte {
	const space = " \t\r\n"
	text = text[:min(len(text), 80)]
	text, ok := bytes.CutPrefix(bytes.TrimLeft(text, `"`+space), []byte(":"))
	text = bytes.TrimLeft(text, `"`+space)
	if end := bytes.IndexAny(text, `",}`+space); ok && end > 0 {
		return text[:end]
	}
	return nil
}
