package shaper

import (
	"fmt"

	"github.com/weir/weir/internal/admit"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/store"
)

// probeEvery is how long a probe that never reports back blocks the next.
const probeEvery = 30 * store.Second

// A circuit is one breaker.
type circuit struct {
	policy.Circuit
	scope string
	part  *partition // nil if it stops the whole key

	// probe is a counter with room for one call, so that the store picks a
	// single probe for the whole fleet. It is nil while the circuit is closed.
	probe   *meter
	probing micros // a probe is out until then
	closed  micros // when it last closed
}

// circuits returns the breakers that stand before p's calls.
func (s *shaper) circuits(p *partition) [3]*circuit {
	return [...]*circuit{&s.own, &s.fleet, &p.circuit}
}

// barrier refuses if a circuit allows none of p's calls. Otherwise it returns
// the half-open one that the next call must probe, if any.
func (s *shaper) barrier(p *partition, now micros) (halfOpen *circuit, r *admit.Refusal) {
	if s.own.Until == 0 && s.fleet.Until == 0 && p.circuit.Until == 0 {
		return nil, nil
	}
	for _, c := range s.circuits(p) {
		switch wait := c.Until - s.offset - now; {
		case c.Until == 0:
		case wait > 0:
			return nil, &admit.Refusal{Reason: admit.CircuitOpen, Detail: s.cause(c), RetryAfter: wait.Duration()}
		case now < c.probing:
			return nil, &admit.Refusal{Reason: admit.CircuitOpen, Detail: s.cause(c) + "; a probe is out", RetryAfter: store.Second.Duration()}
		case halfOpen == nil:
			halfOpen = c
		}
	}
	return halfOpen, nil
}

func (s *shaper) cause(c *circuit) string {
	switch c {
	case &s.own:
		return "calls keep failing to reach the server"
	case &s.fleet:
		return "the server keeps failing"
	}
	return "the server keeps refusing"
}

// refuseBarred refuses l's calls but the one that will be the probe.
func (s *shaper) refuseBarred(l *lane, r *admit.Refusal, now micros) {
	if len(l.slots) == 0 || l.slots[0].probe == nil {
		s.refuseAll(l, r, now)
		return
	}
	probe := l.waiting.Head().Value
	s.queue.Remove(&probe.item)
	for it := l.waiting.Head(); it != nil; it = l.waiting.Head() {
		s.refuse(it.Value, r, now)
	}
	s.join(l, probe)
}

// probeDrawn notes that this replica got the probe, or that another has it.
func (s *shaper) probeDrawn(c *circuit, ours bool, now micros) {
	if c.probing = now + store.Second; ours {
		c.probing = now + probeEvery
		s.emit(admit.Event{Change: admit.CircuitProbed, Partition: c.partition()})
	}
}

// returnProbe lets another call probe, since this one proved nothing.
func (s *shaper) returnProbe(l *lane, c *circuit) {
	if c.probing = 0; c.probe != nil {
		c.probe.adjust(0, -1)
		s.report(l, 0)
	}
}

func (c *circuit) partition() string {
	if c.part == nil {
		return ""
	}
	return c.part.id
}

// judge counts an attempt's outcome toward the breakers.
func (s *shaper) judge(p *Permit, o *admit.Outcome, now micros) {
	switch {
	case p.probe != nil && p.probe.Until != 0 && p.at >= p.probe.Until-horizon:
		s.judgeProbe(p, o, now)
	case s.cfg.Breaker.Disabled || s.own.Until != 0 || s.fleet.Until != 0:
	case o.Verdict == admit.Abandoned || p.sent < max(s.own.closed, s.fleet.closed):
	case o.Verdict == admit.Answered:
		if !o.Report.Throttled {
			s.health.Succeeded(now, o.FailedBefore)
		}
	case o.Report.Throttled && len(s.partitions) > 1:
		// One partition's throttles stop that partition alone.
	default:
		if !o.FailedBefore {
			s.health.Failed(now, o.Verdict == admit.ServerError)
		}
		if failing, answered := s.health.Failing(s.cfg.Breaker.FailureRatio, s.cfg.Breaker.MinCalls); answered {
			s.trip(&s.fleet, p.lane, now)
		} else if failing {
			s.trip(&s.own, p.lane, now)
		}
	}
}

func (s *shaper) judgeProbe(p *Permit, o *admit.Outcome, now micros) {
	c, l, part := p.probe, p.lane, p.lane.part
	switch {
	case o.Verdict == admit.Abandoned:
		s.returnProbe(l, c)
	case o.Verdict == admit.Unreachable && c != &s.own:
		// That may be this replica's network: let another try.
		s.returnProbe(l, c)
		s.trip(&s.own, l, now)
	case o.Verdict != admit.Answered || c.part != nil && throttles(&o.Report):
		s.trip(c, l, now)
	default:
		s.setCircuit(c, policy.Circuit{}, now)
		s.shareCircuit(c, l)
		if !throttles(&o.Report) && part.backoff.Strikes > 1 {
			// An outage says nothing about the server's rate.
			part.backoff.Strikes = 0
			s.lapse(l)
		}
	}
}

func (s *shaper) trip(c *circuit, l *lane, now micros) {
	if s.cfg.Breaker.Disabled {
		return
	}
	next := c.Circuit
	next.Trip(now+s.offset, store.Span(s.cfg.Breaker.Cooldown), store.Span(s.cfg.Breaker.MaxCooldown))
	s.setCircuit(c, next, now)
	s.shareCircuit(c, l)
}

func (s *shaper) shareCircuit(c *circuit, l *lane) {
	switch {
	case c.part != nil:
		s.share(l)
	case c == &s.fleet && s.link != nil:
		s.link.note.changed = true
		s.report(l, 0)
	}
}

// setCircuit moves c to a new state. Opening it refuses the calls that wait.
func (s *shaper) setCircuit(c *circuit, next policy.Circuit, now micros) {
	if next == c.Circuit || s.cfg.Breaker.Disabled {
		return
	}
	c.Circuit, c.probing, c.probe = next, 0, nil
	if next.Until == 0 {
		if c.closed = now; c.part == nil {
			s.health = policy.Health{}
		}
		s.emit(admit.Event{Change: admit.CircuitClosed, Partition: c.partition()})
		return
	}
	c.probe = &meter{
		counter: store.Counter{Name: fmt.Sprintf("%s/probe/%.0f", c.scope, next.Until), Kind: store.Token, Count: 1, Burst: 1, Period: probeEvery},
		gate:    gate{constraint: admit.ByCircuit},
	}
	s.emit(admit.Event{Change: admit.CircuitOpened, Partition: c.partition(), For: next.Cooldown.Duration()})
	for _, p := range s.affected(c) {
		if _, r := s.barrier(p, now); r != nil {
			for _, l := range p.lanes {
				s.refuseAll(l, r, now)
			}
		}
	}
}

func (s *shaper) affected(c *circuit) map[string]*partition {
	if c.part != nil {
		return map[string]*partition{c.part.name: c.part}
	}
	return s.partitions
}
