package shaper

import (
	"crypto/sha256"
	"encoding/hex"
	"slices"
	"strings"
	"time"

	"github.com/weir/weir/internal/admit"
	"github.com/weir/weir/internal/store"
	"github.com/weir/weir/quota"
)

const (
	// maxLate is the most that a late timer is made up for.
	maxLate = 10 * store.Millisecond
	// maxMargin bounds the 1% by which a period is stretched. The margin pays
	// for lateness made up, and for jitter on the way to the server.
	maxMargin = 100 * store.Millisecond
)

// A meter is this replica's side of one counter in the store.
type meter struct {
	counter store.Counter // with Held, Used and Plan as last known, and Adjust yet to be sent
	unit    string
	gate    gate

	limit quota.Limit    // resolved; zero unless it is configured
	zone  *time.Location // to which a fixed window is aligned, unless UTC
	guard bool           // it backs up another meter for the same limit
	// refunded says that a call has cost less than it reserved, so what waiting
	// calls reserve does not tell how long they will take.
	refunded bool
	budget   *budget // if the server stated it
}

var kinds = [...]store.Kind{
	quota.LeakyBucket:    store.Leaky,
	quota.TokenBucket:    store.Token,
	quota.FixedWindow:    store.Fixed,
	quota.SlidingLog:     store.Log,
	quota.SlidingCounter: store.Sliding,
	quota.Concurrent:     store.Concurrent,
}

// newMeters returns the meters for a scope's limits. It reuses those of old
// that keep their name, since leases and waiting calls refer to them.
func newMeters(scope string, limits []quota.Limit, old []*meter) []*meter {
	var meters []*meter
	add := func(l quota.Limit, text string, guard bool) {
		name := counterName(scope, l)
		named := func(m *meter) bool { return m.counter.Name == name }
		if i := slices.IndexFunc(meters, named); i >= 0 {
			// Two limits on one counter: only the tighter matters.
			m := meters[i]
			if l.Burst = min(l.Burst, m.limit.Burst); l.Count > m.limit.Count {
				l.Count, text = m.limit.Count, strings.TrimPrefix(m.gate.detail, "limit ")
			}
			m.configure(name, l, text, guard && m.guard)
			return
		}
		m := new(meter)
		if i := slices.IndexFunc(old, named); i >= 0 {
			m = old[i]
		}
		m.configure(name, l, text, guard)
		meters = append(meters, m)
	}
	for _, l := range limits {
		text := l.String()
		l = l.Resolved()
		add(l, text, false)
		if l.Algorithm == quota.LeakyBucket && l.Unit != "" {
			// Spacing alone lets a window overflow by one call's cost.
			l.Algorithm = quota.SlidingLog
			add(l, text, true)
		}
	}
	return meters
}

// counterName leaves out the count, so that editing a limit refills nothing.
func counterName(scope string, l quota.Limit) string {
	name := scope + "/" + unitName(l.Unit) + "/" + l.Period.String() + "/" + l.Algorithm.String()
	if l.Zone != "" {
		name += "/" + l.Zone
	}
	return name
}

func unitName(unit string) string {
	if unit == "" {
		return "requests"
	}
	return unit
}

// digest stands in for text that must not leave the process.
func digest(text string) string {
	sum := sha256.Sum256([]byte(text))
	return hex.EncodeToString(sum[:8])
}

func (m *meter) configure(name string, l quota.Limit, text string, guard bool) {
	m.limit, m.unit, m.guard = l, l.Unit, guard
	m.gate.constraint, m.gate.detail = admit.ByLimit, "limit "+text

	c := &m.counter
	c.Name, c.Kind = name, kinds[l.Algorithm]
	c.Count, c.Burst, c.Period = float64(l.Count), float64(l.Burst), store.Span(l.Period)
	if c.Kind == store.Leaky || c.Kind == store.Token || c.Kind == store.Log {
		margin := min(c.Period/100, maxMargin)
		c.Period += margin
		// A little of the margin is left for the rounding of slots.
		c.Late = min(margin*0.99, maxLate)
	}
	if l.Zone != "" {
		// The limit was validated; should the zone have vanished since, UTC serves.
		m.zone, _ = time.LoadLocation(l.Zone)
	}
}

// edge returns the end of the window that a draw at now may open, both on the
// store's clock. It follows the zone's own clock across a change of offset.
func (m *meter) edge(now, reach micros) micros {
	if m.limit.Period > time.Hour {
		// Such windows differ in length, so when a slot is booked beyond the end
		// of this one, the store cannot work out the end of the next.
		now += reach
	}
	t := time.UnixMicro(int64(now)).In(m.zone)
	_, offset := t.Zone()
	period := m.limit.Period.Microseconds()
	wall := ((int64(now)+int64(offset)*1e6)/period + 1) * period
	end := time.UnixMicro(wall - int64(offset)*1e6).In(m.zone)
	if _, later := end.Zone(); m.limit.Period > time.Hour {
		if shifted := wall - int64(later)*1e6; shifted > int64(now) {
			return micros(shifted)
		}
	}
	return micros(end.UnixMicro())
}

// gateBefore returns the gate at which m stops l.
func (m *meter) gateBefore(l *lane) *gate {
	if m.budget != nil {
		return m.budget.gateFor(l)
	}
	return &m.gate
}

// cost returns what one call with the given costs takes from m.
func (m *meter) cost(costs []admit.Cost) float64 {
	if m.counter.Kind == store.Concurrent || m.gate.constraint == admit.ByPace || m.gate.constraint == admit.ByCircuit {
		return 1
	}
	return float64(costIn(costs, m.unit))
}

func costIn(costs []admit.Cost, unit string) int64 {
	for _, c := range costs {
		if c.Unit == unit {
			return c.N
		}
	}
	if unit == "" {
		return 1
	}
	return 0
}

// brief reports whether m's period is too short to allow for a slot used late.
func (m *meter) brief() bool { return m.limit.Period > 0 && m.limit.Period < time.Second }

// capacity returns the highest cost that m can ever grant.
func (m *meter) capacity() float64 {
	if m.counter.Kind == store.Token {
		return m.counter.Burst
	}
	return m.counter.Count
}

// refundable reports whether an unused slot of the given cost can be given back.
// One that was spaced is simply lost, since later ones are booked behind it and
// a refund would let a call go together with one of those. That includes a token
// bucket so small that it fills within the horizon.
func (m *meter) refundable(cost float64) bool {
	switch c := &m.counter; c.Kind {
	case store.Concurrent:
		return false
	case store.Leaky:
		return m.unit != ""
	case store.Token:
		return c.Burst >= 2*(cost+c.Count*float64(horizon/c.Period))
	default:
		return true
	}
}

// adjust queues a correction to the slot at the given time on the store's clock.
func (m *meter) adjust(at micros, units float64) {
	m.counter.Adjust = append(m.counter.Adjust, store.Adjustment{At: at, Units: units})
}

// giveBack queues the refund of a slot that went unused.
func (m *meter) giveBack(at micros, cost float64) {
	c := &m.counter
	if n := len(c.Adjust) - 1; n >= 0 && c.Adjust[n].At == at && c.Adjust[n].Unused {
		c.Adjust[n].Units -= cost
		return
	}
	c.Adjust = append(c.Adjust, store.Adjustment{At: at, Units: -cost, Unused: true})
}
