package shaper

import (
	"slices"

	"github.com/weir/weir/internal/admit"
	"github.com/weir/weir/internal/store"
)

// maxClaim is the longest that a claim keeps other lanes waiting.
const maxClaim = store.Second

// A claim keeps the room in a narrow limit for one lane. Without it, a lane
// that needs two busy limits, its route's and its partition's, might never find
// room in both at once; and a low priority might never get a turn at a limit
// that it shares with a higher one.
type claim struct {
	lane  *lane
	gates [2]*gate
	gate  gate // where the other lanes wait
}

// A nap is a lane's stay at a narrow limit's gate.
type nap struct {
	gate   *gate
	length micros
	count  int // of naps since the lane was last served
}

func (g *gate) narrow() bool { return g.constraint == admit.ByLimit && !g.keyWide }

// bars reports whether c keeps l from asking the store.
func (c *claim) bars(l *lane) bool {
	return c.lane != nil && c.lane != l && c.gate.until != 0 &&
		slices.ContainsFunc(l.meters, func(m *meter) bool { return slices.Contains(c.gates[:], &m.gate) })
}

// stake claims the gates for l, unless another lane has a claim.
func (s *shaper) stake(l *lane, gates [2]*gate, now micros) {
	if c := &s.claim; c.lane == nil || c.lane == l || c.gate.until <= now {
		c.lane, c.gates = l, gates
		c.gate.constraint, c.gate.detail = admit.ByLimit, gates[0].detail
		// Nobody can tell when it will end, so it has no due time.
		c.gate.until, c.gate.rank = now+maxClaim, absolute
		s.rearm(&c.gate, now)
	}
}

// dropClaim ends l's claim, if it has one.
func (s *shaper) dropClaim(l *lane) {
	if s.claim.lane == l {
		s.claim.lane = nil
		s.open(&s.claim.gate)
	}
}

// favorStarved claims g, which is opening, for a lane that keeps losing it.
func (s *shaper) favorStarved(g *gate) {
	if !g.narrow() || g == &s.claim.gate || !g.contested || len(g.parked) > crowd {
		return
	}
	if l := slices.MaxFunc(g.parked, func(a, b *lane) int { return a.nap.count - b.nap.count }); l.nap.count > starving {
		s.stake(l, [2]*gate{g}, s.g.now())
	}
}

// noteNap follows l's parking at g. If l has just had its turn at a slower
// limit, it keeps that turn until g opens.
func (s *shaper) noteNap(l *lane, rank int, g *gate, now micros) {
	if g.keyWide || g == &s.claim.gate {
		return
	}
	last := l.nap
	l.nap = nap{gate: g, length: g.until - now, count: last.count + 1}
	hadTurn := last.gate != nil && last.gate != g && last.gate.narrow() && last.gate.contested && !last.gate.stops(rank, now)
	brief := g.narrow() && l.nap.length <= min(last.length, maxClaim/2) && len(g.parked) <= crowd
	if hadTurn && brief && (rank >= g.rank || last.count > starving) {
		s.stake(l, [2]*gate{last.gate, g}, now)
	} else {
		s.dropClaim(l)
	}
}
