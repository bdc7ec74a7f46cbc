package weir

import (
	"context"
	"log/slog"
	"slices"
	"sync"

	"golang.org/x/time/rate"
)

// Each topic may log this many lines at once, and then one a second.
const logBurst = 5

// An eventLog writes events to a logger, rationing each topic apart so that a
// flood of one kind of 429 cannot hide another.
type eventLog struct {
	logger *slog.Logger

	mu      sync.Mutex
	rations map[topic]*ration // bounded, since a topic is made of our constants
}

type topic struct {
	kind     EventKind
	throttle Throttle
	reason   Reason
	circuit  Circuit
}

type ration struct {
	limiter *rate.Limiter
	dropped int // since the last line
}

func newEventLog(logger *slog.Logger) *eventLog {
	return &eventLog{logger: logger, rations: make(map[topic]*ration)}
}

func (l *eventLog) write(ctx context.Context, e *Event) {
	level, message := headline(e)
	if !l.logger.Enabled(ctx, level) {
		return
	}
	if dropped, ok := l.allow(topic{e.Kind, e.Throttle, e.Reason, e.Circuit}); ok {
		l.logger.LogAttrs(ctx, level, message, attrs(e, dropped)...)
	}
}

func (l *eventLog) allow(t topic) (dropped int, ok bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	r := l.rations[t]
	if r == nil {
		r = &ration{limiter: rate.NewLimiter(1, logBurst)}
		l.rations[t] = r
	}
	if !r.limiter.Allow() {
		r.dropped++
		return 0, false
	}
	dropped, r.dropped = r.dropped, 0
	return dropped, true
}

// headline returns a message made only of constants. What others wrote goes in
// attributes, which a handler escapes.
func headline(e *Event) (slog.Level, string) {
	switch {
	case e.Kind == EventOutcomeUnknown:
		return slog.LevelError, "weir: outcome unknown"
	case e.Reason == ReasonCanceled:
		return slog.LevelDebug, "weir: call canceled"
	case e.Kind == EventAttempt && e.Throttle != "":
		return slog.LevelWarn, "weir: throttled"
	case e.Kind == EventCircuit && e.Circuit == CircuitOpen:
		return slog.LevelWarn, "weir: circuit open"
	}
	switch e.Kind {
	case EventRefusal:
		return slog.LevelWarn, "weir: call refused"
	case EventGiveUp:
		return slog.LevelWarn, "weir: not retrying"
	case EventStoreDown:
		return slog.LevelWarn, "weir: store down"
	case EventLookupFailed:
		return slog.LevelWarn, "weir: partition limits lookup failed"
	case EventRetry:
		return slog.LevelInfo, "weir: retrying"
	case EventHold:
		return slog.LevelInfo, "weir: holding calls"
	case EventPace:
		return slog.LevelInfo, "weir: pace changed"
	case EventCircuit:
		return slog.LevelInfo, "weir: circuit " + string(e.Circuit)
	case EventStoreUp:
		return slog.LevelInfo, "weir: store up"
	}
	return slog.LevelDebug, "weir: " + string(e.Kind)
}

// attrs returns the event's key and those of its other fields that are set.
func attrs(e *Event, dropped int) []slog.Attr {
	var priority, failure string
	if e.Priority != 0 {
		priority = e.Priority.String()
	}
	if e.Err != nil {
		failure = e.Err.Error() // as text, so that no handler unwraps it
	}
	optional := slices.DeleteFunc([]slog.Attr{
		slog.String("partition", e.Partition),
		slog.String("route", e.Route),
		slog.String("priority", priority),
		slog.Int("attempt", e.Attempt),
		slog.Int("status", e.Status),
		slog.String("throttle", string(e.Throttle)),
		slog.String("reason", string(e.Reason)),
		slog.Duration("duration", e.Duration),
		slog.Duration("retry_after", e.RetryAfter),
		slog.Float64("pace", e.Pace),
		slog.String("error", failure),
		slog.Int("dropped", dropped),
	}, func(a slog.Attr) bool { return isZero(a.Value) })
	return append([]slog.Attr{slog.String("key", e.Key)}, optional...)
}

func isZero(v slog.Value) bool {
	return v.Equal(slog.StringValue("")) || v.Equal(slog.IntValue(0)) ||
		v.Equal(slog.DurationValue(0)) || v.Equal(slog.Float64Value(0))
}
