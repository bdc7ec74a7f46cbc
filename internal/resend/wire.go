package resend

import (
	"context"
	"crypto/tls"
	"errors"
	"net"
	"net/http"
	"net/http/httptrace"
	"strings"
	"sync/atomic"
)

// A Trace watches how far one attempt gets. A base transport that reports
// nothing proves nothing, and neither does a nil Trace.
type Trace struct {
	hooks            httptrace.ClientTrace
	asked, connected atomic.Bool
	writes           atomic.Int32
}

// Watch returns a context that reports to a new Trace, as well as to any trace
// that ctx already has.
func Watch(ctx context.Context) (context.Context, *Trace) {
	t := new(Trace)
	t.hooks.GetConn = func(string) { t.asked.Store(true) }
	t.hooks.GotConn = func(httptrace.GotConnInfo) { t.connected.Store(true) }
	t.hooks.WroteHeaders = func() { t.writes.Add(1) }
	return httptrace.WithClientTrace(ctx, &t.hooks), t
}

// Unsent reports whether the attempt asked for a connection and never got one.
func (t *Trace) Unsent() bool { return t != nil && t.asked.Load() && !t.Connected() }

// Connected reports whether the attempt is known to have had a connection.
func (t *Trace) Connected() bool { return t != nil && (t.connected.Load() || t.writes.Load() > 0) }

// Replayed reports whether the request was written more than once, as net/http
// does by itself when a reused connection dies under a keyed request.
func (t *Trace) Replayed() bool { return t != nil && t.writes.Load() > 1 }

// Malformed reports whether net/http would turn req down before dialling. Its
// errors for that have no type, so the request is examined instead.
func Malformed(req *http.Request) bool {
	if u := req.URL; u.Host == "" || u.Scheme != "http" && u.Scheme != "https" {
		return true
	}
	if strings.ContainsFunc(req.Method, notInToken) {
		return true
	}
	for name, values := range req.Header {
		if name == "" || strings.ContainsFunc(name, notInToken) {
			return true
		}
		for _, v := range values {
			if strings.ContainsFunc(v, isControl) {
				return true
			}
		}
	}
	return false
}

func notInToken(r rune) bool {
	return r <= ' ' || r > '~' || strings.ContainsRune(`"(),/:;<=>?@[\]{}`, r)
}

func isControl(r rune) bool { return r < ' ' && r != '\t' || r == 0x7f }

// IsTLS reports whether err is one side turning down the other's TLS, as
// opposed to a connection that broke or timed out.
func IsTLS(err error) bool {
	if op, ok := errors.AsType[*net.OpError](err); ok && op.Op == "remote error" {
		return true // how crypto/tls reports the peer's alert
	}
	return has[*tls.CertificateVerificationError](err) || has[tls.RecordHeaderError](err) ||
		has[tls.AlertError](err) || errors.Is(err, http.ErrSchemeMismatch)
}

func has[E error](err error) bool {
	var target E
	return errors.As(err, &target)
}
