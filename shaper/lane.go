package shaper

import (
	"math/bits"
	"slices"
	"strings"

	"github.com/weir/weir/internal/admit"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/store"
	"github.com/weir/weir/queue"
)

// laneBudgets is how many stated budgets one call follows.
const laneBudgets = 8

// laneKey is what sets a partition's lanes apart: their calls draw on
// different counters, or in different amounts.
type laneKey struct {
	route   *admit.Route
	weight  int64  // the cost in requests
	units   string // the other units that its calls cost, each followed by a space
	budgets policy.Set
	rush    bool // its calls are about to give up, and pass soft gates
}

// A lane holds the calls that are bound by the same things.
type lane struct {
	waiting queue.Lane[*waiter]
	part    *partition
	pause   *gate // the key's
	key     laneKey
	queued  map[string]float64 // the costs of the calls waiting, by unit

	// meters are the configured limits. Slots and permits share the slice, so
	// it is replaced and never changed.
	meters  []*meter
	budgets []*budget
	leases  bool // one of the meters counts concurrency

	gate     *gate // where it is parked, if anywhere
	place    int   // its index there,
	parkedAs int   // and its rank
	soft     bool  // what last stopped it was a soft gate
	nap      nap   // its last
	// earliest is no later than any of its waiters' limits.
	earliest micros

	// slots were drawn ahead of their time from a shared store. They go to
	// whoever is at the head when they fall due.
	slots     []slot
	shelfLife shelfLife
	soonest   micros // of the last draw that brought any
	alarm     alarm
	spare     int // slots to draw beyond the calls waiting

	ticket   bool // the store may be keeping a place for it
	owed     bool // it may draw without waiting for its turn at the key's limits
	reminded bool // it is in the link's list of those owed
	lent     int  // slots in a row that it has lent
	passed   int  // draws in a row that a higher rank or a cheaper call went ahead of
	dirty    bool // it has news for the store

	used, served micros // when a call last arrived, and last got a slot
}

// A slot is the store's leave for one call.
type slot struct {
	at    micros // on the store's clock
	seq   float64
	round int64 // the partition's, when the slot was drawn
	// marks holds, for each of the lane's budgets, its use up to this call.
	marks  [laneBudgets]float64
	meters []*meter
	leased bool
	costs  []admit.Cost
	owner  *waiter  // the only call that it suits, in a lane with units
	probe  *circuit // the half-open circuit that it tests
}

// A shelfLife is how late a slot from a shared store may be used.
type shelfLife struct {
	// fresh is for a call that arrives after the slot fell due. It fits in the
	// limits' margins, so that no window overflows.
	fresh micros
	// awaited is for a call that was there in time, and that only a stall of the
	// process or the store has kept back. To lose a slow limit's slot to that
	// would cost more than the jitter does.
	awaited micros
}

func shelfLifeOf(meters []*meter) shelfLife {
	life := shelfLife{fresh: maxLate, awaited: maxLate}
	for _, m := range meters {
		c := &m.counter
		if c.Late > 0 {
			life.fresh = min(life.fresh, c.Late)
		}
		if c.Kind == store.Leaky {
			life.awaited = max(life.awaited, min(c.Period/micros(c.Count)/10, maxMargin))
		}
	}
	return life
}

// laneFor returns the lane for a call.
func (s *shaper) laneFor(p *partition, c *admit.Call) *lane {
	key := laneKey{route: c.Route, weight: 1, budgets: p.budgetsFor(c.Method, c.Path)}
	for _, cost := range c.Costs {
		if cost.Unit == "" {
			key.weight = cost.N
		} else {
			key.units += cost.Unit + " "
		}
	}
	return s.lane(p, key)
}

func (s *shaper) lane(p *partition, key laneKey) *lane {
	if l := p.recent; l != nil && l.key == key {
		return l
	}
	l := p.lanes[key]
	if l == nil {
		l = &lane{part: p, pause: &s.pause, key: key, used: p.used, earliest: forever}
		for set := key.budgets; set != 0 && len(l.budgets) < laneBudgets; set &= set - 1 {
			l.budgets = append(l.budgets, p.budgets[bits.TrailingZeros32(uint32(set))])
		}
		s.equip(l)
		p.lanes[key] = l
		s.lanes++
	}
	p.recent = l
	return l
}

// equip gives l the meters of its key, partition and route.
func (s *shaper) equip(l *lane) {
	units := strings.Fields(l.key.units)
	l.meters = slices.DeleteFunc(slices.Concat(s.meters, l.part.meters, s.routeMeters(l.key.route)), func(m *meter) bool {
		return m.unit != "" && !slices.Contains(units, m.unit)
	})
	l.leases = slices.ContainsFunc(l.meters, func(m *meter) bool { return m.counter.Kind == store.Concurrent })
}

func (s *shaper) routeMeters(r *admit.Route) []*meter {
	if r == nil {
		return nil
	}
	meters, ok := s.routes[r]
	if !ok {
		meters = newMeters("route."+digest(r.Pattern), r.Limits, nil)
		for _, m := range meters {
			m.gate.detail += " on " + r.Pattern
		}
		if s.routes == nil {
			s.routes = make(map[*admit.Route][]*meter)
		}
		s.routes[r] = meters
	}
	return meters
}

// dropIfEmpty forgets l if it has nothing to do. Permits may still refer to it.
func (s *shaper) dropIfEmpty(l *lane) {
	if l.waiting.Len() == 0 && len(l.slots) == 0 && l.part.lanes[l.key] == l && s.draw.lane != l {
		delete(l.part.lanes, l.key)
		l.part.recent = nil
		s.lanes--
	}
}

// want returns how many of l's calls have no slot yet, counting only those of
// the highest such priority, and the rank at which to ask for them.
func (l *lane) want() (n, rank int) {
	if l.key.units != "" {
		// A slot suits one cost, so each is drawn for the head alone.
		if head := l.waiting.Head(); head != nil && len(l.slots) == 0 {
			return 1, l.rank(head.Priority)
		}
		return 0, 0
	}
	covered := len(l.slots)
	for p := queue.High; p >= queue.Low; p-- {
		if n = l.waiting.Count(p) - covered; n > 0 {
			return n, l.rank(p)
		}
		covered = -n
	}
	return 0, 0
}

// starving is how many times in a row others may go ahead of a lane before it
// outranks them all for one draw.
const starving = 8

func (l *lane) rank(p queue.Priority) int {
	if l.passed >= starving {
		p = queue.High + 1
	}
	return int(p - queue.Low)
}

// settle tells the queue whether l is ready to draw.
func (s *shaper) settle(l *lane) {
	n, _ := l.want()
	s.queue.SetBlocked(&l.waiting, n == 0 || l.gate != nil)
}

// ring hands out the slots that have fallen due.
func (l *lane) ring(s *shaper, now micros) { s.release(l, now) }

// release gives l's due slots to its calls. A slot that comes too late lapses,
// since using it would bunch calls.
func (s *shaper) release(l *lane, now micros) {
	for len(l.slots) > 0 {
		sl := &l.slots[0]
		due := sl.at - s.offset
		if now < due {
			s.set(&l.alarm, due, now, l)
			break
		}
		w, lapse := s.taker(l, sl, now), due+l.shelfLife.fresh
		if w != nil && w.arrived <= due {
			lapse = due + l.shelfLife.awaited
		}
		if w == nil && sl.owner == nil && now <= lapse {
			if l.alarm.at == 0 || l.alarm.at > lapse+1 {
				s.set(&l.alarm, lapse+1, now, l)
			}
			break
		}
		if w == nil || now > lapse {
			s.waste(l, sl)
			l.spare = 0
		} else {
			s.grant(w, sl, now)
			l.lent = 0
		}
		l.popSlot()
	}
	if len(l.slots) == 0 {
		l.alarm.stop()
	}
	s.settle(l)
}

func (l *lane) popSlot() {
	l.slots[0] = slot{}
	l.slots = l.slots[1:]
}

// taker returns the call that gets sl, or nil. It refuses on the way those
// whose deadline no longer leaves the server time to answer.
func (s *shaper) taker(l *lane, sl *slot, now micros) *waiter {
	if w := sl.owner; w != nil {
		if w.lane != l {
			return nil
		}
		return w
	}
	return s.head(l, now)
}

// revoke gives up all of l's slots.
func (s *shaper) revoke(l *lane) {
	for i := range l.slots {
		s.waste(l, &l.slots[i])
	}
	l.slots = nil
	l.alarm.stop()
	s.settle(l)
}

// waste gives back a slot that no call will use.
func (s *shaper) waste(l *lane, sl *slot) {
	p := l.part
	p.out--
	p.waste++
	s.open(&p.warmup)
	if sl.probe != nil {
		s.returnProbe(l, sl.probe)
	}
	if sl.leased {
		s.returnLeases(l, sl.meters)
	}
	for _, m := range sl.meters {
		if cost := m.cost(sl.costs); m.refundable(cost) {
			m.giveBack(sl.at, cost)
			s.open(&m.gate)
			s.report(l, soon)
		}
	}
}

func (s *shaper) returnLeases(l *lane, meters []*meter) {
	l.part.leased--
	for _, m := range meters {
		if m.counter.Kind == store.Concurrent {
			m.counter.Held--
			s.open(&m.gate)
		}
	}
	if s.link != nil {
		s.report(l, 0)
	}
}
