package redisquota

import (
	"math"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/weir/weir/internal/store"
)

// Outage is what calls do while Redis is down. Whichever applies, a replica
// keeps the holds that it knows, and goes back to Redis by itself.
type Outage uint8

const (
	// KeepShare lets each replica carry on with its share of every limit: its
	// recent part of the key's traffic, or see [Config.Replicas].
	KeepShare Outage = iota
	// FailOpen lets calls go with no limit, and does not count them.
	FailOpen
	// FailClosed refuses calls with weir.ErrStoreUnavailable.
	FailClosed
)

const (
	// floorShare is split among the replicas as the least that each may take.
	floorShare = 0.1
	// forgetShare is how long a replica trusts what it heard of the traffic.
	forgetShare = time.Minute
)

// drawFreely answers x by its holds and notes alone.
func (m *mirror) drawFreely(x *store.Exchange) {
	m.mu.Lock()
	defer m.mu.Unlock()
	counters, now := x.Counters, m.now()
	m.sweep(now)
	x.Counters = nil
	m.local.Exchange(x, now)
	x.Counters = counters
}

// drawShare answers x from the local table. Every slot there stands for those
// that the rest of the fleet is drawing meanwhile, so the table's counts, and
// the policy that reads them, stay in the fleet's terms.
func (m *mirror) drawShare(x *store.Exchange, replicas int) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.share == 0 {
		m.share = m.fairShare(replicas)
	}
	counters, now := x.Counters, m.now()
	m.sweep(now)
	x.Counters = make([]store.Counter, len(counters))
	for i := range counters {
		c, k := &x.Counters[i], m.memo(&counters[i], now)
		seeded := k.share > 0
		if !seeded {
			k.share = m.share
		}
		if *c = scale(counters[i], k.share); !seeded {
			// A replica that has just used its batch is half a turn ahead of its share.
			b := m.estimate(k, &counters[i], 0.5, now)
			if c.Kind == store.Leaky && k.born != 0 {
				// Replicas that lose Redis together must not go in step.
				b.Used += rand.Float64() * (c.Cost - counters[i].Cost)
			}
			m.local.Seed(c, b)
		}
	}
	m.local.Exchange(x, now)

	for i := range counters {
		counters[i].Used = x.Counters[i].Used
	}
	x.Counters = counters
	x.Seq += math.Round(float64(len(x.Slots)) * (1/m.share - 1))
}

func (m *mirror) fairShare(replicas int) float64 {
	if m.total == 0 || time.Since(m.heardAt) > forgetShare {
		return 1 / float64(max(replicas, m.replicas))
	}
	return max(m.own/m.total, floorShare/float64(m.replicas))
}

// scale returns c as a replica with the given share draws on it.
func scale(c store.Counter, share float64) store.Counter {
	c.Cost /= share
	c.Held /= share
	c.MinGap /= store.Micros(share)
	c.Plan.Gap /= store.Micros(share)
	c.Adjust = slices.Clone(c.Adjust)
	for i := range c.Adjust {
		c.Adjust[i].Units /= share
	}
	if c.Kind == store.Fixed || c.Kind == store.Log || c.Kind == store.Sliding {
		// Shares are measured: one that is a hair short must not lose a slot.
		c.Count += min(c.Cost/4, c.Count/20)
	}
	// A share of less than one slot becomes one slot, less often.
	c.Burst = max(c.Burst, c.Cost)
	if c.Kind != store.Stated && c.Cost > c.Count {
		c.Period = store.Micros(math.Ceil(float64(c.Period) * c.Cost / c.Count))
		c.Count = c.Cost
	}
	return c
}
