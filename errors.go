package weir

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"strings"
	"syscall"
	"time"

	"github.com/weir/weir/internal/admit"
	"github.com/weir/weir/internal/resend"
)

// An [*Error] matches at most one of these with [errors.Is]. All but
// ErrOutcomeUnknown are refusals: weir would not let the call out, and no
// write was applied. A write is a POST, a PATCH, or any other call whose method
// is not idempotent.
var (
	// ErrQueueFull means that too many calls were waiting, or that too many
	// keys or partitions were in use.
	ErrQueueFull = errors.New("weir: queue is full")

	// ErrWaitTooLong means that the call's turn would come too late for its
	// deadline, Config.MaxWait or [WithoutWaiting]. If the deadline was the
	// tightest, the error also matches [context.DeadlineExceeded].
	ErrWaitTooLong = errors.New("weir: wait is too long")

	// ErrCircuitOpen means that the downstream has kept failing, and is being
	// left alone for a while.
	ErrCircuitOpen = errors.New("weir: circuit is open")

	// ErrCostTooHigh means that the call costs more than a limit ever allows at
	// once, so waiting would not help.
	ErrCostTooHigh = errors.New("weir: cost is too high")

	// ErrStoreUnavailable means that Config.Store is down and is set to fail
	// closed.
	ErrStoreUnavailable = errors.New("weir: store is unavailable")

	// ErrClosed means that the Transport was closed or is shutting down.
	ErrClosed = errors.New("weir: transport is closed")

	// ErrOutcomeUnknown means that a write may have been applied, and no reply
	// says whether it was. Ask the server, or send the call again with the same
	// idempotency key.
	ErrOutcomeUnknown = errors.New("weir: outcome is unknown")
)

// An Error is why a call got no response. It matches its sentinel, if it has
// one, and its cause with [errors.Is].
//
// Its text names only the kind of cause, since a cause's own text may quote a
// URL or a body. [errors.Unwrap] returns the cause itself.
type Error struct {
	// Key names the downstream.
	Key string

	// RetryAfter is how soon another call is likely to go. Zero means unknown.
	RetryAfter time.Duration

	// Sent reports whether any attempt may have reached the server, including
	// one that redirected to this call.
	Sent bool

	// Attempts is how many times the call left the queue.
	Attempts int

	// Status is the last reply's status code, or zero if there was none.
	Status int

	// IdempotencyKey is the key that weir generated for the call, if any.
	IdempotencyKey string

	reason   Reason
	detail   string // free of secrets
	cause    error
	ctxErr   error // what the context said, which a cause need not match
	sentinel error
}

// Error describes the failure without quoting the request or its reply.
func (e *Error) Error() string {
	var b strings.Builder
	if e.sentinel != nil {
		b.WriteString(e.sentinel.Error())
	} else {
		b.WriteString("weir: call failed")
	}
	fmt.Fprintf(&b, " for %q", e.Key)
	if e.detail != "" {
		b.WriteString(": " + e.detail)
	}
	if e.Status != 0 {
		fmt.Fprintf(&b, "; last status %d", e.Status)
	}
	if e.Attempts > 1 {
		fmt.Fprintf(&b, "; %d attempts", e.Attempts)
	}
	if !e.Sent {
		b.WriteString("; nothing was sent")
	}
	if e.RetryAfter > 0 {
		fmt.Fprintf(&b, "; try again in %v", max(e.RetryAfter.Round(time.Millisecond), time.Millisecond))
	}
	return b.String()
}

// Is reports whether target is e's sentinel, or the error of a context that
// ended the call.
func (e *Error) Is(target error) bool {
	return target != nil && (target == e.sentinel || target == e.ctxErr)
}

// Unwrap returns the cause, or nil. For a retry that weir refused, that is the
// error of the attempt before it. Its text may hold anything.
func (e *Error) Unwrap() error { return e.cause }

// Timeout reports whether the call ran out of time. [net/url.Error] asks only
// the error that it wraps directly.
func (e *Error) Timeout() bool { return errors.Is(e, context.DeadlineExceeded) || isTimeout(e.cause) }

func isTimeout(err error) bool {
	var t interface{ Timeout() bool }
	return errors.As(err, &t) && t.Timeout()
}

// explain returns the label and sentinel of a refusal.
func explain(r admit.Reason) (Reason, error) {
	switch r {
	case admit.QueueFull:
		return ReasonQueueFull, ErrQueueFull
	case admit.WaitTooLong:
		return ReasonWaitTooLong, ErrWaitTooLong
	case admit.CircuitOpen:
		return ReasonCircuitOpen, ErrCircuitOpen
	case admit.StoreUnavailable:
		return ReasonStoreUnavailable, ErrStoreUnavailable
	case admit.CostTooHigh:
		return ReasonCostTooHigh, ErrCostTooHigh
	case admit.Closed:
		return ReasonClosed, ErrClosed
	}
	return ReasonCanceled, nil
}

// A plainError is a cause of our own, whose text is safe to show.
type plainError string

func (e plainError) Error() string { return string(e) }

const (
	errNoURL      plainError = "the request has no URL"
	errNoResponse plainError = "the base transport returned neither a response nor an error"
)

// A maskedError hides the text of its cause, which may quote a secret.
type maskedError struct {
	what  string // failed
	cause error
}

func (e *maskedError) Error() string { return "weir: " + e.what + " failed: " + describe(e.cause) }
func (e *maskedError) Unwrap() error { return e.cause }

// A redisError is an error reply from Redis, known by the method that go-redis
// marks it with. Its first word is a code; the rest may quote a command.
type redisError interface {
	error
	RedisError()
}

// errAttemptTimeout ends an attempt's context. It is a timeout, but not the
// caller's deadline, so it does not match [context.DeadlineExceeded].
var errAttemptTimeout = fmt.Errorf("weir: attempt timed out: %w", os.ErrDeadlineExceeded)

// describe says what kind of error err is. It uses only words that cannot have
// come from a request or a reply.
func describe(err error) string {
	if plain, ok := errors.AsType[plainError](err); ok {
		return string(plain)
	}
	if errors.Is(err, errAttemptTimeout) {
		return "attempt timed out"
	}
	if reply, ok := errors.AsType[redisError](err); ok {
		code, _, _ := strings.Cut(reply.Error(), " ")
		return fmt.Sprintf("Redis answered %.16q", code)
	}
	if dns, ok := errors.AsType[*net.DNSError](err); ok {
		if dns.IsNotFound {
			return "no such host"
		}
		return "DNS lookup failed"
	}
	if errno, ok := errors.AsType[syscall.Errno](err); ok {
		return errno.Error()
	}
	for _, known := range []error{context.Canceled, context.DeadlineExceeded, net.ErrClosed, io.ErrClosedPipe} {
		if errors.Is(err, known) {
			return known.Error()
		}
	}
	switch {
	case errors.Is(err, io.EOF), errors.Is(err, io.ErrUnexpectedEOF):
		return "connection closed before the reply"
	case resend.IsTLS(err):
		return fmt.Sprintf("TLS failed (%T)", innermost(err))
	case isTimeout(err):
		return "timed out"
	}
	return fmt.Sprintf("%T (unwrap for its text)", innermost(err))
}

func innermost(err error) error {
	for inner := errors.Unwrap(err); inner != nil; inner = errors.Unwrap(err) {
		err = inner
	}
	return err
}
