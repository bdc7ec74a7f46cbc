package weir

import (
	"context"
	"time"

	"github.com/weir/weir/headers"
	"github.com/weir/weir/internal/admit"
	"github.com/weir/weir/queue"
)

// An Event is something that happened to a call or to a key. Its Kind says
// which other fields are set, beyond Key.
//
// Kind, Route, Priority, Throttle, Reason and Circuit each have few values, and
// suit metric labels. Later releases may add values.
type Event struct {
	Kind EventKind
	Key  string

	// Route (the pattern, if any), Priority and Attempt (counted from 1) are
	// set on every event about a call.
	Route    string
	Priority queue.Priority
	Attempt  int

	// Partition is a digest, on events about a key's state. It is empty for a
	// whole key or its only partition.
	Partition string

	Duration   time.Duration
	RetryAfter time.Duration
	Status     int // zero: no reply
	Throttle   Throttle
	Reason     Reason
	Circuit    Circuit
	Pace       float64 // calls a second

	// Err has text that is safe to show. What it wraps may not be.
	Err error
}

// EventKind says what an [Event] reports.
type EventKind string

// Events about a call.
const (
	// EventWait follows a wait in the queue, of Duration. An attempt that goes
	// at once has none.
	EventWait EventKind = "wait"
	// EventRefusal is an attempt that was not let out, after waiting Duration.
	// It has a Reason and an Err, and may have a RetryAfter.
	EventRefusal EventKind = "refusal"
	// EventAttempt follows each attempt. It has the Duration until the headers,
	// and a Status with any Throttle and RetryAfter, or else a Reason and an Err.
	EventAttempt EventKind = "attempt"
	// EventRetry says that the attempt will be repeated after Duration. Its
	// other fields are those of the EventAttempt.
	EventRetry EventKind = "retry"
	// EventGiveUp says that the attempt was worth repeating but will not be,
	// for Reason.
	EventGiveUp EventKind = "give_up"
	// EventOutcomeUnknown is a call that ends in [ErrOutcomeUnknown], with that
	// Err, its Reason and the last Status.
	EventOutcomeUnknown EventKind = "outcome_unknown"
)

// Events about a key's state, whether it changed here or on another replica.
const (
	// EventHold says that a partition sends nothing for Duration.
	EventHold EventKind = "hold"
	// EventPace is a newly learned Pace, or zero when it lapses.
	EventPace EventKind = "pace"
	// EventCircuit is a breaker's new Circuit. If open, it cools for Duration.
	EventCircuit EventKind = "circuit"
	// EventStoreDown says that the store's outage policy now applies, with an Err.
	EventStoreDown EventKind = "store_down"
	// EventStoreUp says that the store answers again.
	EventStoreUp EventKind = "store_up"
	// EventLookupFailed is a failure of Config.PartitionLimits, with an Err.
	EventLookupFailed EventKind = "lookup_failed"
)

// Throttle is the way in which a reply turned a call away. It is empty for a
// reply that did not.
type Throttle string

// The kinds of throttle.
const (
	ThrottleRate      Throttle = "rate"      // a rate limit
	ThrottleOverload  Throttle = "overload"  // a busy server, which may have applied the call
	ThrottleIsolated  Throttle = "isolated"  // about this call alone, as with a lock conflict
	ThrottlePermanent Throttle = "permanent" // waiting won't help, as with a billing cap
)

func throttleOf(r *headers.Report) Throttle {
	switch {
	case r.Permanent:
		return ThrottlePermanent
	case r.Throttled && !r.Isolated && r.NotApplied:
		return ThrottleRate
	case r.Throttled && !r.Isolated:
		return ThrottleOverload
	case r.Throttled, r.NotApplied:
		return ThrottleIsolated
	}
	return ""
}

// Reason says why a call was refused, failed, or was not sent again.
type Reason string

// Reasons that go with the sentinel errors of the same names.
const (
	ReasonQueueFull        Reason = "queue_full"
	ReasonWaitTooLong      Reason = "wait_too_long"
	ReasonCircuitOpen      Reason = "circuit_open"
	ReasonCostTooHigh      Reason = "cost_too_high"
	ReasonStoreUnavailable Reason = "store_unavailable"
	ReasonClosed           Reason = "closed"
)

// Reasons for an attempt to get no reply.
const (
	ReasonCanceled       Reason = "canceled"        // the caller's context ended
	ReasonAttemptTimeout Reason = "attempt_timeout" // see retry.Policy.AttemptTimeout
	ReasonBadRequest     Reason = "bad_request"     // a malformed request, or a body that failed
	ReasonTransport      Reason = "transport"       // any other error from Config.Base
)

// Reasons to give up, besides [ReasonWaitTooLong] and [ReasonClosed].
const (
	ReasonMaxAttempts  Reason = "max_attempts" // see retry.Policy.MaxAttempts
	ReasonRetryBudget  Reason = "retry_budget" // see retry.Policy.Budget
	ReasonUnsafe       Reason = "unsafe"       // a write without an idempotency key
	ReasonUnreplayable Reason = "unreplayable" // the body cannot be had again
)

// An observer passes events to the hook and the log. A Transport with neither
// has a nil observer, and builds no events.
type observer struct {
	hook func(context.Context, Event)
	log  *eventLog
}

func newObserver(cfg *Config) *observer {
	if cfg.OnEvent == nil && cfg.Logger == nil {
		return nil
	}
	o := &observer{hook: cfg.OnEvent}
	if cfg.Logger != nil {
		o.log = newEventLog(cfg.Logger)
	}
	return o
}

func (o *observer) emit(ctx context.Context, e *Event) {
	if o.hook != nil {
		o.hook(ctx, *e)
	}
	if o.log != nil {
		o.log.write(ctx, e)
	}
}

// changed reports a shaper's event.
func (o *observer) changed(change admit.Event) {
	e := Event{Key: change.Key, Partition: change.Partition, Duration: change.For, Pace: change.Pace}
	switch change.Change {
	case admit.Held:
		e.Kind = EventHold
	case admit.PaceChanged:
		e.Kind = EventPace
	case admit.CircuitOpened:
		e.Kind, e.Circuit = EventCircuit, CircuitOpen
	case admit.CircuitProbed:
		e.Kind, e.Circuit = EventCircuit, CircuitHalfOpen
	case admit.CircuitClosed:
		e.Kind, e.Circuit = EventCircuit, CircuitClosed
	case admit.StoreDown:
		e.Kind, e.Err = EventStoreDown, &maskedError{"the store", change.Err}
	case admit.StoreUp:
		e.Kind = EventStoreUp
	}
	o.emit(context.Background(), &e)
}
