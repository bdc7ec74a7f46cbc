package shaper

import (
	"github.com/weir/weir/headers"
	"github.com/weir/weir/internal/admit"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/store"
)

// throttles reports whether a reply asks for the whole partition to slow down.
func throttles(r *headers.Report) bool { return r.Throttled && !r.Permanent && !r.Isolated }

// learn takes in a reply.
func (s *shaper) learn(p *Permit, o *admit.Outcome, now micros) {
	part, r := p.lane.part, &o.Report
	var spent *budget
	if !s.cfg.NoLearning && len(r.Budgets)+len(part.budgets) > 0 {
		spent = s.readBudgets(p, o, now)
	}
	if !throttles(r) {
		if o.Verdict == admit.Answered {
			s.latency.add(now - p.sent)
			part.ramp.Accepted()
		}
		return
	}
	part.waste++
	// A named budget's own plan stops the routes that draw on it.
	if spent == nil || spent.id.Name == "" || len(part.budgets) == 1 && spent.depth == 0 {
		s.throttled(p, r, spent != nil, now)
	}
}

// throttled holds the partition. The first refusal of a round also sets the
// pace, unless a spent budget or the server's own overload explains it.
func (s *shaper) throttled(p *Permit, r *headers.Report, explained bool, now micros) {
	l, part := p.lane, p.lane.part
	maxHold := store.Span(s.cfg.MaxHold)
	wait := min(store.Span(r.RetryAfter), maxHold)
	hold := wait
	if p.round == part.backoff.Round {
		accepted := p.seq - part.wasted - part.waste
		pause := part.backoff.Refused(now+s.offset, accepted, part.learned.Doubt(now-p.sent))
		if hold = max(wait, pause); r.NotApplied && !explained && !s.cfg.NoLearning {
			pace := part.learned
			hold = pace.Refused(policy.Refusal{
				At: p.at, Now: now + s.offset, Seq: p.seq, Accepted: accepted,
				Wait: wait, Recent: part.samples[0], Limit: s.evenRate(part),
			}, pause, !s.cfg.NoProbing)
			s.setPace(part, pace)
		} else if wait == 0 {
			hold = max(hold, store.Second/2)
		}
		if s.beginRound(part); wait == maxHold {
			part.ramp = policy.NewRamp(1)
		}
		if part.circuit.Until == 0 && part.backoff.Hopeless(now+s.offset) {
			s.trip(&part.circuit, l, now)
		}
		s.share(l)
	}
	if until := now + min(hold, maxHold); hold > 0 && until > part.hold.until {
		s.hold(part, until, now)
		part.holdNews = true
		s.report(l, 0)
	}
	s.report(l, soon)
}

// beginRound voids the slots that were drawn before a refusal, and makes sure
// that calls will not resume in a burst.
func (s *shaper) beginRound(p *partition) {
	for _, l := range p.lanes {
		// Until the store hears of them, void slots count as accepted calls.
		if s.revoke(l); p.waste > 0 {
			s.report(l, soon)
		}
	}
	switch {
	case p.backoff.Strikes > 1:
		p.ramp = policy.NewRamp(1)
	case p.backoff.Strikes == 1 && p.learned.Rate == 0 && s.evenRate(p) == 0:
		p.ramp = s.coldRamp()
	}
}

// coldRamp bounds the first calls to a server of which nothing is known. A
// fleet's replicas may all start together, so each of those sends fewer.
func (s *shaper) coldRamp() policy.Ramp {
	if s.link != nil {
		return policy.NewRamp(1)
	}
	return policy.NewRamp(2)
}

// hold silences p until the given time, calls already waiting included.
func (s *shaper) hold(p *partition, until, now micros) {
	if until > max(p.hold.until, now)+horizon || p.hold.until <= now {
		s.emit(admit.Event{Change: admit.Held, Partition: p.id, For: (until - now).Duration()})
	}
	s.shut(&p.hold, until, now)
	for _, l := range p.lanes {
		s.revoke(l)
		s.dropHopeless(l, &p.hold, now)
	}
}

// evenRate returns the calls a second to which configured limits space all of
// p's calls, or 0.
func (s *shaper) evenRate(p *partition) (rate float64) {
	for _, meters := range [...][]*meter{s.meters, p.meters} {
		for _, m := range meters {
			if c := &m.counter; m.unit == "" && (c.Kind == store.Leaky || c.Kind == store.Token) {
				if r := float64(m.limit.Count) / m.limit.Period.Seconds(); rate == 0 || r < rate {
					rate = r
				}
			}
		}
	}
	return rate
}

func (s *shaper) setPace(p *partition, pace policy.Pace) {
	if pace.Rate != p.learned.Rate {
		s.emit(admit.Event{Change: admit.PaceChanged, Partition: p.id, Pace: pace.Rate})
	}
	p.learned = pace
	switch {
	case pace.Rate > 0 && p.pace == nil:
		p.pace = &meter{
			counter: store.Counter{Name: p.scope() + "/pace", Kind: store.Leaky, Period: store.Second, Late: maxLate},
			gate:    gate{constraint: admit.ByPace, detail: "the pace learned from refusals"},
		}
	case pace.Rate <= 0 && p.pace != nil:
		s.open(&p.pace.gate)
		p.pace = nil
	}
}

// lapse drops a pace that has had nothing to do.
func (s *shaper) lapse(l *lane) {
	s.setPace(l.part, policy.Pace{})
	s.share(l)
}

// minGap returns how close two calls may come while a learned pace makes up
// for a late timer. A server that has refused may allow no burst at all, so
// the lateness is made up a little at a time.
func minGap(rate float64) micros {
	interval := store.Second / micros(rate)
	return max(interval-max(interval/16, store.Millisecond/2)-max(4*store.Millisecond-interval, 0), 0)
}
