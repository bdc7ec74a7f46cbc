package shaper

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/weir/weir/headers"
	"github.com/weir/weir/internal/admit"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/store"
	"github.com/weir/weir/quota"
)

// A budget is a quota that the server states. Its plan is in its counter.
type budget struct {
	meter
	rushGate gate // for the lanes that may be stopped only by its being spent

	id    policy.Identity
	index int
	size  int64
	route policy.Route // where it was first seen,
	depth int          // and which segment of that bears its name

	state policy.Budget
	read  micros // when this replica last saw it in a reply
}

func (b *budget) gateFor(l *lane) *gate {
	if l.key.rush {
		return &b.rushGate
	}
	return &b.gate
}

func (s *shaper) openBudget(b *budget) {
	s.open(&b.gate)
	s.open(&b.rushGate)
}

// encode makes the plan carry the state that it came from.
func (b *budget) encode() {
	if p := &b.counter.Plan; p.Seq > 0 && p.Data == "" {
		p.Data = policy.Encode(b.state)
	}
}

// adopt takes up another replica's plan, if that is the later.
func (b *budget) adopt(p *store.Plan) {
	if p.Supersedes(&b.counter.Plan) {
		b.counter.Plan, b.state = *p, policy.Decode[policy.Budget](p.Data)
	}
}

// budgetsFor returns the budgets that a call is expected to draw on.
func (p *partition) budgetsFor(method, path string) policy.Set {
	if p.routes == nil {
		return 0
	}
	route := policy.NewRoute(method, path)
	set, _ := p.routes.Lookup(&route)
	return set
}

// identify returns the identity of a budget that can be followed.
func identify(b *headers.Budget, throttled bool) (id policy.Identity, ok bool) {
	id = policy.Identity{Name: b.Name, Window: store.Span(b.Window)}
	if b.Unit != "requests" {
		id.Unit = quota.Limit{Unit: b.Unit}.Resolved().Unit
	}
	if id.Name == "" && id.Window == 0 {
		id.Size = b.Limit
	}
	switch {
	case strings.HasPrefix(id.Unit, "concurrent"):
		return id, false
	case !b.HasRemaining:
		return id, b.Limit > 0 && b.Window > 0
	}
	// A refusal with a limit of zero is a push-back and describes no quota.
	return id, !throttled || b.Limit > 0 || b.Remaining > 0 || b.Window > 0 || b.Name != ""
}

// readBudgets follows the budgets in a reply. If the reply is a refusal that
// one of them explains, it returns that one.
func (s *shaper) readBudgets(p *Permit, o *admit.Outcome, now micros) (spent *budget) {
	part, report := p.lane.part, &o.Report
	route := policy.NewRoute(p.method, p.path)
	var stated, changed policy.Set
	for i := range report.Budgets {
		h := &report.Budgets[i]
		id, ok := identify(h, report.Throttled)
		if !ok {
			continue
		}
		b := part.findBudget(id)
		if b == nil {
			b = s.addBudget(part, policy.Listing{Identity: id, Limit: h.Limit, Route: route, Depth: policy.Depth(id.Name, p.path)})
			s.share(p.lane)
		}
		r := s.reading(p, b, h, report, now)
		if stated&(1<<b.index) != 0 {
			// Two that look alike: the later counts only if it is the tighter.
			r.Seq = min(r.Seq, b.counter.Plan.Seq)
		}
		stated |= 1 << b.index
		if b.read = now; b.state.Read(&b.counter.Plan, &r) {
			changed |= 1 << b.index
		}
		if r.Spent {
			spent = b
		}
	}
	if part.routes == nil || stated == 0 && (o.Verdict != admit.Answered || report.Throttled) {
		return nil
	}
	if stated != p.lane.key.budgets {
		changed |= s.retire(p, &route, stated)
	}
	if part.routes.Learn(&route, stated) {
		s.reroute(part)
	}
	s.replan(p.lane, changed, spent != nil, now)
	return spent
}

func (s *shaper) reading(p *Permit, b *budget, h *headers.Budget, report *headers.Report, now micros) policy.Reading {
	r := policy.Reading{
		At: p.sent + s.offset, Now: now + s.offset, Seq: p.seq, Cost: b.cost(p.costs),
		Limit: float64(min(h.Limit, 1e12)), Remaining: float64(min(h.Remaining, 1e12)), HasRemaining: h.HasRemaining,
		Reset: store.Span(h.Reset), Window: store.Span(h.Window),
		Wait: store.Span(report.RetryAfter), Reserve: s.cfg.Reserve, MaxWait: store.Span(s.cfg.MaxHold),
	}
	r.Spent = throttles(report) && h.HasRemaining && r.Remaining < max(r.Cost, 1) && h.Reset > 0 && r.Wait > 0
	if i := slices.Index(p.lane.budgets, b); i >= 0 {
		r.Mark = p.marks[i]
	} else if plan := &b.counter.Plan; plan.Seq > 0 {
		// The call was not known to draw on it: place it by its neighbours.
		r.Mark = min(b.state.Mark+(p.seq-plan.Seq)*r.Cost, max(b.counter.Used, b.state.Mark))
	} else {
		r.Mark = b.counter.Used
	}
	return r
}

// retire lets go of the budgets that p's route used to state and no longer does.
func (s *shaper) retire(p *Permit, route *policy.Route, stated policy.Set) (changed policy.Set) {
	known, seen := p.lane.part.routes.Lookup(route)
	for _, b := range p.lane.budgets {
		bit := policy.Set(1) << b.index
		if seen && known&^stated&bit != 0 && b.state.Retire(&b.counter.Plan, p.at, p.seq) {
			changed |= bit
		}
	}
	return changed
}

// replan makes new plans known to the calls that wait on them.
func (s *shaper) replan(l *lane, changed policy.Set, spent bool, now micros) {
	if changed == 0 {
		return
	}
	within := soon
	if spent {
		within = 0
	}
	for _, b := range l.part.budgets {
		if changed&(1<<b.index) == 0 {
			continue
		}
		b.counter.Plan.Data = ""
		if s.link == nil {
			s.openBudget(b)
			continue
		}
		// The lane's next draw brings the plan to the store. Those asleep on
		// the old one come back in time to carry it.
		for _, g := range [...]*gate{&b.gate, &b.rushGate} {
			if g.until > now+within && !slices.ContainsFunc(g.parked, func(l *lane) bool { return len(l.slots) > 0 }) {
				g.until, g.due = now+within, 0
				s.rearm(g, now)
			}
		}
		s.revokeBeyond(l.part, b)
	}
	if s.link != nil {
		if key := l.key; changed&^key.budgets != 0 {
			key.budgets = changed
			l = s.lane(l.part, key)
		}
		s.report(l, within)
	}
}

// revokeBeyond gives up slots that were drawn for more than b turns out to have.
func (s *shaper) revokeBeyond(p *partition, b *budget) {
	plan := &b.counter.Plan
	for _, l := range p.lanes {
		if i, n := slices.Index(l.budgets, b), len(l.slots); i >= 0 && n > 0 {
			if last := &l.slots[n-1]; last.marks[i] > plan.Ceiling && last.at < plan.Resume {
				s.revoke(l)
			}
		}
	}
}

func (p *partition) findBudget(id policy.Identity) *budget {
	for _, b := range p.budgets {
		if b.id == id {
			return b
		}
	}
	return nil
}

// addBudget starts to follow a budget. When there are too many, it takes the
// place of the one that has gone unseen the longest.
func (s *shaper) addBudget(p *partition, l policy.Listing) *budget {
	b := &budget{id: l.Identity, index: len(p.budgets), size: l.Limit, route: l.Route, depth: l.Depth}
	b.id.Name = strings.Clone(b.id.Name)
	b.budget, b.unit = b, l.Unit
	b.counter = store.Counter{Kind: store.Stated, Name: policy.CounterName(p.scope(), l.Identity)}
	b.gate = gate{constraint: admit.ByBudget, detail: "the server's budget of " + unitName(l.Unit)}
	if l.Name != "" {
		b.gate.detail += fmt.Sprintf(" named %q", l.Name)
	}
	b.rushGate = b.gate
	if p.routes == nil {
		p.routes = new(policy.Routes)
	}
	if b.index < policy.MaxBudgets {
		p.budgets = append(p.budgets, b)
	} else {
		old := slices.MinFunc(p.budgets, func(a, b *budget) int { return cmp.Compare(a.read, b.read) })
		b.index = old.index
		p.routes.Forget(old.index)
		s.openBudget(old)
		s.reroute(p)
		p.budgets[b.index] = b
	}
	p.routes.Describe(b.index, l.Limit, l.Depth)
	return b
}

// reroute moves p's waiting calls to the lanes of the budgets that they are
// now expected to draw on. Slots that were drawn without those are void.
func (s *shaper) reroute(p *partition) {
	var waiters []*waiter
	for _, l := range p.lanes {
		waiters = slices.AppendSeq(waiters, l.waiting.All())
	}
	slices.SortStableFunc(waiters, func(a, b *waiter) int { return cmp.Compare(a.arrived, b.arrived) })
	for _, w := range waiters {
		key := w.lane.key
		if key.budgets = p.budgetsFor(w.permit.method, w.permit.path); key != w.lane.key {
			s.move(w, s.lane(p, key))
		}
	}
	for _, l := range p.lanes {
		if l.waiting.Len() == 0 {
			s.revoke(l)
			s.dropIfEmpty(l)
		}
	}
}

func (p *partition) listings() []policy.Listing {
	listings := make([]policy.Listing, len(p.budgets))
	for i, b := range p.budgets {
		listings[i] = policy.Listing{Identity: b.id, Limit: b.size, Route: b.route, Depth: b.depth}
	}
	return listings
}

// adoptListings follows the budgets that other replicas have seen. It reports
// whether one that this replica has just seen is missing from the list.
func (s *shaper) adoptListings(p *partition, listings []policy.Listing, now micros) (missing bool) {
	if s.cfg.NoLearning {
		return false
	}
	added := false
	for _, l := range listings[:min(len(listings), policy.MaxBudgets)] {
		if p.findBudget(l.Identity) == nil {
			b := s.addBudget(p, l)
			p.routes.Learn(&l.Route, 1<<b.index)
			added = true
		}
	}
	if added {
		s.reroute(p)
	}
	return slices.ContainsFunc(p.budgets, func(b *budget) bool {
		return b.read > 0 && now-b.read < store.Minute && !slices.ContainsFunc(listings, func(l policy.Listing) bool { return l.Identity == b.id })
	})
}
