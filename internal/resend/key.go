package resend

import (
	"crypto/rand"
	"fmt"
	"net/http"
	"strings"

	"github.com/weir/weir/retry"
)

// KeyHeaders names the headers that carry an idempotency key.
type KeyHeaders []string

// NewKeyHeaders returns the well-known headers and those that p adds.
func NewKeyHeaders(p retry.Policy) KeyHeaders {
	names := append(KeyHeaders{"Idempotency-Key", "X-Idempotency-Key", "PayPal-Request-Id"}, p.IdempotencyHeaders...)
	if p.GenerateIdempotencyHeader != "" {
		names = append(names, p.GenerateIdempotencyHeader)
	}
	return names
}

// In reports whether h has a key. An entry with no values counts, since that
// is how net/http lets a caller vouch for a request. A blank value does not: it
// is most likely an unset variable, and protects nothing.
func (k KeyHeaders) In(h http.Header) bool {
	for name, values := range h {
		for _, want := range k {
			if len(name) == len(want) && strings.EqualFold(name, want) &&
				(len(values) == 0 || strings.TrimSpace(values[0]) != "") {
				return true
			}
		}
	}
	return false
}

// HideBlankKey returns req, which has no key, in a form that net/http will not
// send again by itself, as it would on seeing even a blank Idempotency-Key. The
// header is still sent, under a spelling that net/http does not look for.
func HideBlankKey(req *http.Request) *http.Request {
	for _, name := range []string{"Idempotency-Key", "X-Idempotency-Key"} {
		if values, ok := req.Header[name]; ok {
			req = req.Clone(req.Context())
			delete(req.Header, name)
			req.Header[strings.ToLower(name)] = values
		}
	}
	return req
}

// NewKey returns a random UUID, the one form of key that every API accepts.
func NewKey() string {
	var b [16]byte
	rand.Read(b[:])
	b[6] = b[6]&0x0f | 0x40 // version 4
	b[8] = b[8]&0x3f | 0x80 // the variant of RFC 9562
	return fmt.Sprintf("%x-%x-%x-%x-%x", b[:4], b[4:6], b[6:8], b[8:10], b[10:])
}
