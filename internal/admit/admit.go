// Package admit holds what passes between the transport and the shaper. The
// types live here so that they stay out of the public API.
package admit

import (
	"time"

	"github.com/weir/weir/headers"
	"github.com/weir/weir/internal/store"
	"github.com/weir/weir/queue"
	"github.com/weir/weir/quota"
)

// Config is valid, and has its defaults filled in.
type Config struct {
	Limits  []quota.Limit
	Backend store.Backend // nil: this process alone

	MaxQueue      int // waiting calls per key
	MaxKeys       int
	MaxPartitions int           // per key
	MaxHold       time.Duration // the longest that one reply can silence anything

	NoLearning bool    // obey holds, but learn no pace and follow no stated budget
	NoProbing  bool    // never raise a learned pace
	Reserve    float64 // the share of a stated budget left to others, below 1

	Breaker Breaker

	// Observe, if not nil, is called outside all locks.
	Observe func(Event)
}

// Breaker says when a circuit opens and for how long.
type Breaker struct {
	Disabled     bool
	FailureRatio float64
	MinCalls     int // at most 64, the number of calls remembered
	Cooldown     time.Duration
	MaxCooldown  time.Duration
}

// A Route has limits of its own, which all partitions of a key share. Routes
// are told apart by address.
type Route struct {
	Pattern string
	Limits  []quota.Limit
}

// A Cost is a positive amount in a unit spelled as in a resolved
// [quota.Limit]: "" is requests, of which a call costs 1 unless it says so.
type Cost struct {
	Unit string
	N    int64
}

// A Call asks for one attempt to be let out.
type Call struct {
	Key string
	// Partition may be a secret. Only a digest of it leaves the process.
	Partition       string
	PartitionLimits []quota.Limit
	Route           *Route // nil: none
	// Method and Path tell which stated budgets the call draws on.
	Method, Path string

	Priority queue.Priority
	Tenant   string
	Costs    []Cost // sorted by unit, each at most once; never changed

	// MaxWait is what is left of the call's waiting time; negative: no bound.
	// With 0 the call goes only if it need not wait for anything but the store.
	MaxWait time.Duration
}

// Verdict is what an attempt says about the downstream.
type Verdict uint8

// The verdicts.
const (
	Answered    Verdict = iota // a reply other than a server error; the Report says if it throttles
	ServerError                // 408, or a 5xx that speaks of the server's health
	Unreachable                // a transport error or an attempt timeout
	Abandoned                  // the caller gave up, or is at fault; says nothing
)

// An Outcome is how an attempt ended.
type Outcome struct {
	Verdict Verdict
	Report  headers.Report
	// FailedBefore says that an earlier attempt of this call was a ServerError
	// or Unreachable. The breaker counts calls, not attempts.
	FailedBefore bool
}

// Reason is why a call was not let out.
type Reason uint8

// The reasons.
const (
	QueueFull Reason = iota + 1 // also: shed, or too many keys or partitions
	WaitTooLong
	CircuitOpen
	StoreUnavailable
	CostTooHigh
	Closed
	Canceled // the context ended
)

// A Refusal says why a call was not let out. Nothing was sent or spent.
type Refusal struct {
	Reason     Reason
	Detail     string        // what stood in the way, such as "limit 100/s"; free of secrets
	RetryAfter time.Duration // 0: unknown
	Cause      error         // the store's error, for StoreUnavailable
}
