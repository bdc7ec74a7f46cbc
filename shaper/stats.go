package shaper

import (
	"cmp"
	"math"
	"slices"
	"strings"

	"github.com/weir/weir/internal/admit"
)

// stats takes mu and returns a snapshot.
func (s *shaper) stats() admit.KeyStats {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.closeTab()
	now := s.g.now()
	k := admit.KeyStats{
		Key: s.key, Waiting: s.queue.Len(), InFlight: s.inFlight, Latency: s.latency.mean.Duration(),
		Circuit: s.circuitState(now, &s.own, &s.fleet), Paused: max(s.pause.until-now, 0).Duration(),
		StoreDown: s.link != nil && s.link.down, Limits: limitStats(s.meters, ""),
	}
	for r, meters := range s.routes {
		k.Limits = append(k.Limits, limitStats(meters, r.Pattern)...)
	}
	slices.SortStableFunc(k.Limits, func(a, b admit.LimitStats) int { return strings.Compare(a.Route, b.Route) })
	for _, p := range s.partitions {
		k.Partitions = append(k.Partitions, s.partitionStats(p, now))
	}
	slices.SortFunc(k.Partitions, func(a, b admit.PartitionStats) int { return cmp.Compare(a.Partition, b.Partition) })
	k.Constraint, k.Detail = s.constraint(now)
	return k
}

// constraint returns what stops the most calls or, if none wait, what would
// stop the next one for long.
func (s *shaper) constraint(now micros) (admit.Constraint, string) {
	var worst *gate
	waiting := make(map[*gate]int)
	for l := range s.allLanes {
		if _, r := s.barrier(l.part, now); r != nil {
			return admit.ByCircuit, r.Detail
		}
		// Of the gates before a lane, the one that opens last is the cause.
		g := l.gate
		for o := range l.gates {
			if (o.until > now || o.due > now) && (g == nil || o.due > g.due) {
				g = o
			}
		}
		if g != nil {
			if waiting[g] += l.waiting.Len(); worst == nil || waiting[g] > waiting[worst] {
				worst = g
			}
		}
	}
	if worst == nil {
		return admit.Unconstrained, ""
	}
	return worst.constraint, worst.detail
}

func (s *shaper) circuitState(now micros, circuits ...*circuit) (state admit.Circuit) {
	for _, c := range circuits {
		if c.Until > now+s.offset {
			return admit.CircuitIsOpen
		}
		if c.Until != 0 {
			state = admit.CircuitIsHalfOpen
		}
	}
	return state
}

func (s *shaper) partitionStats(p *partition, now micros) admit.PartitionStats {
	stats := admit.PartitionStats{
		Partition: p.id, Hold: max(p.hold.until-now, 0).Duration(), Circuit: s.circuitState(now, &p.circuit),
		Pace: p.learned.At(now+s.offset, p.seq, !s.cfg.NoProbing), Limits: limitStats(p.meters, ""),
	}
	if limit := s.evenRate(p); limit > 0 {
		stats.Pace = min(stats.Pace, limit)
	}
	for _, l := range p.lanes {
		stats.Waiting += l.waiting.Len()
	}
	for _, b := range p.budgets {
		if b.state.Limit > 0 {
			stats.Budgets = append(stats.Budgets, admit.BudgetStats{
				Name: b.id.Name, Unit: unitName(b.unit), Limit: int64(b.state.Limit),
				Remaining: int64(b.state.Left(b.counter.Used)), Reset: max(b.state.End-s.offset-now, 0).Duration(),
			})
		}
	}
	return stats
}

func limitStats(meters []*meter, route string) (stats []admit.LimitStats) {
	for _, m := range meters {
		if !m.guard {
			stats = append(stats, admit.LimitStats{Limit: m.limit, Route: route, Used: int64(math.Ceil(m.counter.Used))})
		}
	}
	return stats
}
