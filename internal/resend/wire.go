package resend

import (
	"context"
	"crypto/tls"
	"crypto/x509"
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
func (t *Trace) Unsent() bool { return t != nil && t.asked.Load() && !t.connected.Load() && !t.Wrote() }

// Wrote reports whether the request's headers are known to have been written.
func (t *Trace) Wrote() bool { return t != nil && t.writes.Load() > 0 }

// Replayed reports whether the request was written more than once, as net/http
// does by itself when a reused connection dies under a keyed request.
func (t *Trace) Replayed() bool { return t != nil && t.writes.Load() > 1 }

// Malformed reports whether net/http would refuse to write req. Its errors for
// that have no type, so the request is examined instead.
func Malformed(req *http.Request) bool {
	switch u := req.URL; {
	case u.Host == "", u.Scheme != "http" && u.Scheme != "https",
		strings.ContainsFunc(u.RequestURI(), isControl),
		strings.ContainsFunc(req.Method, notInToken),
		req.ContentLength > 0 && req.Body == nil:
		return true
	}
	for name, values := range req.Header {
		if name == "" || strings.ContainsFunc(name, notInToken) {
			return true
		}
		for _, v := range values {
			if strings.ContainsFunc(v, notInValue) {
				return true
			}
		}
	}
	return false
}

func notInToken(r rune) bool {
	return r <= ' ' || r > '~' || strings.ContainsRune(`"(),/:;<=>?@[\]{}`, r)
}

func notInValue(r rune) bool { return isControl(r) && r != '\t' }

func isControl(r rune) bool { return r < ' ' || r == 0x7f }

// IsTLS reports whether err is one side turning down the other's TLS, as
// opposed to a connection that broke or timed out.
func IsTLS(err error) bool {
	if op, ok := errors.AsType[*net.OpError](err); ok && op.Op == "remote error" {
		return true // how crypto/tls reports the peer's alert
	}
	return has[*tls.CertificateVerificationError](err) || has[tls.RecordHeaderError](err) ||
		has[tls.AlertError](err) || errors.Is(err, http.ErrSchemeMismatch) ||
		// A caller's own check of the certificate returns these bare.
		has[x509.UnknownAuthorityError](err) || has[x509.HostnameError](err) || has[x509.CertificateInvalidError](err)
}

func has[E error](err error) bool {
	var target E
	return errors.As(err, &target)
}
