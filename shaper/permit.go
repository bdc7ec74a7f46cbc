package shaper

import (
	"time"

	"github.com/weir/weir/internal/admit"
	"github.com/weir/weir/internal/store"
)

// A Permit lets one attempt go. The zero Permit is not valid.
type Permit struct {
	slot
	s            *shaper
	lane         *lane
	method, path string
	sent, waited micros
}

// issue completes p, which has its slot, as its call leaves.
func (s *shaper) issue(p *Permit, l *lane, costs []admit.Cost, now micros) {
	p.s, p.lane, p.costs, p.owner, p.sent = s, l, costs, nil, now
	s.inFlight++
	l.part.sample(p.at, p.seq)
}

// Waited returns how long the attempt was queued.
func (p *Permit) Waited() time.Duration { return p.waited.Duration() }

// Sent returns when the attempt was let out.
func (p *Permit) Sent() time.Time { return p.s.g.start.Add(p.sent.Duration()) }

// Latency returns a time within which most of the key's recent replies came.
func (p *Permit) Latency() time.Duration {
	p.s.mu.Lock()
	defer p.s.mu.Unlock()
	return p.s.latency.high().Duration()
}

// Leased reports whether the attempt holds a concurrency slot.
func (p *Permit) Leased() bool { return p.leased }

// Done says how the attempt ended. It must be called exactly once, when the
// reply's headers arrive or the attempt fails.
func (p *Permit) Done(at time.Time, o *admit.Outcome) {
	s, part := p.s, p.lane.part
	s.mu.Lock()
	defer s.unlock()
	// Another call may have got the lock first, and time must not run back.
	now := max(s.g.at(at), s.used, s.draw.began)
	s.used, part.used = now, now
	s.inFlight--
	part.out--
	s.open(&part.warmup)
	if o.Verdict != admit.Answered || o.Report.Throttled {
		s.closeTab()
	}
	if o.Verdict == admit.Answered || o.Verdict == admit.ServerError {
		s.learn(p, o, now)
	}
	s.judge(p, o, now)
	s.pump(now)
}

// Release frees the attempt's concurrency slots. It must be called exactly
// once if the permit is Leased.
func (p *Permit) Release() {
	s := p.s
	s.mu.Lock()
	defer s.unlock()
	s.returnLeases(p.lane, p.meters)
	s.pump(s.g.now())
}

// Settle says what the attempt really cost in a unit. It may be called once
// for each unit.
func (p *Permit) Settle(unit string, n int64) {
	units := float64(n - costIn(p.costs, unit))
	if units == 0 {
		return
	}
	s := p.s
	s.mu.Lock()
	defer s.unlock()
	// A call that reserved nothing in this unit did not draw on its limits.
	key := p.lane.key
	if unit != "" && costIn(p.costs, unit) == 0 {
		key.units += unit + " "
	}
	l, now := s.lane(p.lane.part, key), s.g.now()
	for _, m := range l.meters {
		if m.unit == unit && m.counter.Kind != store.Concurrent {
			m.adjust(p.at, units)
			m.refunded = m.refunded || units < 0
			s.open(&m.gate)
		}
	}
	if s.report(l, soon); s.link == nil {
		s.prepare(l, nil, 0, 0, now)
		s.table.Exchange(&s.draw.Exchange, now+s.offset)
		s.absorb(now)
	}
	s.pump(now)
}
