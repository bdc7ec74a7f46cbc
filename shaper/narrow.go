package shaper

import (
	"math"
	"slices"

	"github.com/weir/weir/internal/store"
)

// A narrow limit, such as a route's, binds fewer lanes than a wide one, such as
// the key's. A shared store books a wide timeline without gaps, so a lane with
// a narrow limit gets a slot only if it asks when the bookings have reached the
// instant at which its own limit has room. This file gets it there on time.

// briskRate is the calls a second above which a narrow limit would lose more
// than 2% to the wait for a whole batch of others' calls.
const briskRate = 8

// markWide marks the counters that the most lanes share.
func (k *link) markWide(l *lane) {
	s, d := k.s, &k.s.draw
	// Other replicas may have lanes that this one has never seen.
	routed := len(s.routes[l.key.route]) > 0
	apart := routed || l.part.name != "" || len(l.part.budgets) > 1
	breadth := func(m *meter) int {
		switch {
		case m.unit != "" || m.budget != nil && len(l.part.budgets) > 1:
			return 1
		case m.gate.keyWide && apart:
			return s.lanes + 2
		case m.gate.keyWide:
			return s.lanes
		case slices.Contains(s.routes[l.key.route], m):
			return len(s.partitions)
		case routed:
			return max(len(l.part.lanes), 2)
		}
		return len(l.part.lanes)
	}
	widest := 2
	for _, m := range d.meters {
		widest = max(widest, breadth(m))
	}
	for i, m := range d.meters {
		d.Counters[i].Wide = breadth(m) == widest
	}
}

// backlog returns how long after a draw c has its next slot, if c is a bucket.
func backlog(c *store.Counter) micros {
	switch c.Kind {
	case store.Leaky:
		return micros(c.Used/c.Count) * c.Period
	case store.Token:
		return micros((c.Used+c.Cost-c.Burst)/c.Count) * c.Period
	default:
		return 0
	}
}

// booked returns how far ahead the draw found its wide buckets booked.
func (d *draw) booked() (ahead micros) {
	for i := range d.Counters {
		if c := &d.Counters[i]; c.Wide {
			ahead = max(ahead, backlog(c))
		}
	}
	return min(ahead, horizon)
}

// foresee shuts the gates of narrow buckets until their next slots, sparing the
// exchange that the store would refuse. That exchange also takes a ticket, so
// this is only for a replica that has had its partition to itself.
func (k *link) foresee(now micros) {
	s, d := k.s, &k.s.draw
	// With nothing wide, slots are booked ahead. Under a busy key, it is the
	// refusal that gets a lane there on time.
	wide := slices.ContainsFunc(d.Counters, func(c store.Counter) bool { return c.Wide })
	if !wide || slices.ContainsFunc(s.meters, func(m *meter) bool { return m.gate.until > now-soon }) {
		return
	}
	for i, m := range d.meters {
		if c := &d.Counters[i]; !c.Wide && m.limit.Period > 0 && m.unit == "" && c.Kind == store.Leaky && backlog(c) > soon {
			g := &m.gate
			g.due, g.rank = d.Now+backlog(c)-s.offset, d.Rank
			g.until = g.due - d.Lead - k.trip.mean/2
			s.rearm(g, now)
		}
	}
}

// owe lets l keep its turn at the key's limits, if a narrow one has refused it
// or holds it to a modest share.
func (k *link) owe(l *lane, now micros) {
	s, d := k.s, &k.s.draw
	if d.Want == 0 || d.Bound == store.Stale || len(s.meters) == 0 {
		return
	}
	if len(d.Slots) > 0 {
		rate := narrowRate(l)
		if l.owed = rate*float64(max(s.lanes, 2)) <= s.evenRate(l.part); l.owed {
			k.remind(l)
			if rate > briskRate {
				k.briskUntil = now + store.Second
			}
		}
		return
	}
	if l.owed = d.Bound >= 0 && !d.meters[d.Bound].gate.keyWide; l.owed {
		g := d.meters[d.Bound].gateBefore(l)
		if n, rank := l.want(); n > 0 && l.gate == nil && g.stops(rank, now) {
			s.park(l, rank, g, now)
		}
	}
}

// narrowRate returns the most calls a second that l's partition and route allow.
func narrowRate(l *lane) float64 {
	rate := math.Inf(1)
	for _, m := range l.meters {
		if c := &m.counter; !m.gate.keyWide && m.unit == "" && (c.Kind == store.Leaky || c.Kind == store.Token) {
			rate = min(rate, c.Count*float64(store.Second/c.Period))
		}
	}
	return rate
}

// remind notes that l, which is owed a turn, is awake.
func (k *link) remind(l *lane) {
	if !l.reminded {
		l.reminded = true
		k.owed = append(k.owed, l)
	}
}

// forgetOwed drops the lanes that have no calls from the list of those owed.
func (k *link) forgetOwed() {
	k.owed = slices.Clone(slices.DeleteFunc(k.owed, func(l *lane) bool {
		l.reminded = l.waiting.Len() > 0
		return !l.reminded
	}))
}

// outOfTurn returns a lane that may draw although its equals must wait at the
// key's limits, and its head.
func (s *shaper) outOfTurn(now micros) (*lane, *waiter) {
	k := s.link
	for k != nil && len(k.owed) > 0 {
		l := k.owed[0]
		if _, r := s.barrier(l.part, now); r == nil && l.owed && l.gate == nil {
			w := s.head(l, now)
			if n, rank := l.want(); n > 0 && s.passes(l, rank, now) {
				return l, w
			}
		}
		l.reminded, k.owed[0], k.owed = false, nil, k.owed[1:]
	}
	return nil, nil
}

// passes reports whether only the turns of its equals keep l from asking.
func (s *shaper) passes(l *lane, rank int, now micros) bool {
	for g := range l.gates {
		if g.stops(rank, now) && (!g.keyWide || g.rank > rank) {
			return false
		}
	}
	return !s.claim.bars(l) && s.rampRoom(l, 1) > 0
}
