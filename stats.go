package weir

import (
	"time"

	"github.com/weir/weir/internal/admit"
	"github.com/weir/weir/quota"
)

// KeyStats is a snapshot of one key, as this replica sees it.
type KeyStats struct {
	Key      string
	Waiting  int           // calls in the queue
	InFlight int           // attempts on the wire
	Latency  time.Duration // the recent mean, until a reply's headers

	// Constraint is what most of the waiting calls wait for, and Detail says
	// the same for people, as in "limit 100/s".
	Constraint Constraint
	Detail     string

	Circuit   Circuit
	Pause     time.Duration // what is left of an operator's pause
	StoreDown bool

	Limits     []LimitStats // the key's and its routes'
	Partitions []PartitionStats
}

// PartitionStats is a snapshot of one partition of a key.
type PartitionStats struct {
	Partition string        // a digest; empty for a key's only partition
	Waiting   int           // calls in the queue
	Hold      time.Duration // what is left of a wait that the server caused
	Pace      float64       // learned calls a second; zero: none
	Circuit   Circuit
	Limits    []LimitStats // from Config.PartitionLimits
	Budgets   []BudgetStats
}

// LimitStats is the use of a configured limit, as of the last call under it.
// For a bucket, Used is its level: a busy leaky bucket holds about one call, and
// a token bucket is full at its burst.
type LimitStats struct {
	Limit quota.Limit // with its defaults resolved
	Route string      // the pattern, for a route's limit
	Used  int64       // what now counts against it
}

// BudgetStats is what is thought to be left of a budget that the server stated.
// Its fields mean what those of a headers.Budget do.
type BudgetStats struct {
	Name, Unit       string
	Limit, Remaining int64
	Reset            time.Duration
}

// Circuit is a breaker's state.
type Circuit string

// The states of a breaker.
const (
	CircuitClosed   Circuit = "closed"    // calls go
	CircuitOpen     Circuit = "open"      // calls fail at once
	CircuitHalfOpen Circuit = "half_open" // one call probes the server
)

// Constraint is the kind of thing that calls wait for. It is empty when nothing
// holds them up.
type Constraint string

// The constraints.
const (
	ConstraintLimit   Constraint = "limit"   // a configured limit
	ConstraintBudget  Constraint = "budget"  // a budget that the server stated
	ConstraintPace    Constraint = "pace"    // the pace learned from refusals
	ConstraintHold    Constraint = "hold"    // the wait after a refusal
	ConstraintPause   Constraint = "pause"   // an operator's pause
	ConstraintWarmup  Constraint = "warmup"  // the ramp while nothing is known
	ConstraintCircuit Constraint = "circuit" // the breaker
)

var (
	circuits = map[admit.Circuit]Circuit{
		admit.CircuitIsClosed:   CircuitClosed,
		admit.CircuitIsOpen:     CircuitOpen,
		admit.CircuitIsHalfOpen: CircuitHalfOpen,
	}
	constraints = map[admit.Constraint]Constraint{
		admit.ByLimit:   ConstraintLimit,
		admit.ByBudget:  ConstraintBudget,
		admit.ByPace:    ConstraintPace,
		admit.ByHold:    ConstraintHold,
		admit.ByPause:   ConstraintPause,
		admit.ByWarmup:  ConstraintWarmup,
		admit.ByCircuit: ConstraintCircuit,
	}
)

// Stats returns a snapshot of each key in use, sorted by key. It does not ask
// the store, and its cost grows with the number of keys and partitions.
func (t *Transport) Stats() []KeyStats {
	return convert(t.shaper.Stats(), keyStats)
}

func keyStats(s admit.KeyStats) KeyStats {
	return KeyStats{
		Key:        s.Key,
		Waiting:    s.Waiting,
		InFlight:   s.InFlight,
		Latency:    s.Latency,
		Constraint: constraints[s.Constraint],
		Detail:     s.Detail,
		Circuit:    circuits[s.Circuit],
		Pause:      s.Paused,
		StoreDown:  s.StoreDown,
		Limits:     convert(s.Limits, limitStats),
		Partitions: convert(s.Partitions, partitionStats),
	}
}

func partitionStats(s admit.PartitionStats) PartitionStats {
	return PartitionStats{
		Partition: s.Partition,
		Waiting:   s.Waiting,
		Hold:      s.Hold,
		Pace:      s.Pace,
		Circuit:   circuits[s.Circuit],
		Limits:    convert(s.Limits, limitStats),
		Budgets:   convert(s.Budgets, budgetStats),
	}
}

func limitStats(s admit.LimitStats) LimitStats    { return LimitStats(s) }
func budgetStats(s admit.BudgetStats) BudgetStats { return BudgetStats(s) }

func convert[A, B any](from []A, f func(A) B) []B {
	to := make([]B, len(from))
	for i, a := range from {
		to[i] = f(a)
	}
	return to
}
