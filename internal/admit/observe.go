package admit

import (
	"time"

	"github.com/weir/weir/quota"
)

// Change is the kind of an [Event].
type Change uint8

// The changes that a shaper reports.
const (
	Held          Change = iota + 1 // For: how long
	PaceChanged                     // Pace: calls a second; 0: lapsed
	CircuitOpened                   // For: the cool-down
	CircuitProbed
	CircuitClosed
	StoreDown
	StoreUp
)

// An Event is a change in a key's state, made here or learned from the fleet.
type Event struct {
	Change    Change
	Key       string
	Partition string // a digest; "" for the whole key or its only partition
	For       time.Duration
	Pace      float64
	Err       error // StoreDown: why
}

// Circuit is a breaker's state.
type Circuit uint8

// The states of a breaker.
const (
	CircuitIsClosed Circuit = iota
	CircuitIsOpen
	CircuitIsHalfOpen
)

// Constraint is the kind of thing that calls wait for.
type Constraint uint8

// The constraints.
const (
	Unconstrained Constraint = iota
	ByLimit                  // a configured limit
	ByBudget                 // a budget that the server stated
	ByPace                   // the learned pace
	ByHold                   // a refusal's wait
	ByPause                  // an operator
	ByWarmup                 // the ramp while nothing is known
	ByCircuit
)

// KeyStats is a snapshot of one key on this replica.
type KeyStats struct {
	Key        string
	Waiting    int
	InFlight   int
	Latency    time.Duration // the recent mean, to the reply's headers
	Constraint Constraint    // what most of the waiting calls wait for
	Detail     string        // the same in words, as in [Refusal]
	Circuit    Circuit
	Paused     time.Duration
	StoreDown  bool
	Limits     []LimitStats // the key's and its routes'
	Partitions []PartitionStats
}

// PartitionStats is a snapshot of one partition.
type PartitionStats struct {
	Partition string // a digest
	Waiting   int
	Hold      time.Duration
	Pace      float64 // learned calls a second; 0: none
	Circuit   Circuit
	Limits    []LimitStats
	Budgets   []BudgetStats
}

// LimitStats is a configured limit's use, as of the last draw on it.
type LimitStats struct {
	Limit quota.Limit
	Route string // the pattern, for a route's limit
	Used  int64
}

// BudgetStats is what is thought to be left of a stated budget.
type BudgetStats struct {
	Name, Unit       string
	Limit, Remaining int64
	Reset            time.Duration
}
