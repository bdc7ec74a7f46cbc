package main

import (
	"cmp"
	"math"
	"slices"
	"strings"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/fleet"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/store"
	"github.com/weir/weir/quota"
)

// A snapshot is what status prints. Scripts rely on its JSON.
type snapshot struct {
	Time time.Time   `json:"time"`
	Keys []keyStatus `json:"keys"`
}

type keyStatus struct {
	Key     string  `json:"key"`
	Waiting int     `json:"waiting"`
	Granted float64 `json:"granted"`
	// Rate is measured between snapshots, so the first has none.
	Rate       *float64          `json:"calls_per_second,omitempty"`
	Pause      seconds           `json:"pause_seconds"`
	Circuit    circuitStatus     `json:"circuit"`
	Replicas   []replicaStatus   `json:"replicas"`
	Limits     []limitStatus     `json:"limits"`
	Partitions []partitionStatus `json:"partitions"`

	now store.Micros
}

type replicaStatus struct {
	ID      string  `json:"id"`
	Waiting int     `json:"waiting"`
	Age     seconds `json:"age_seconds"`
}

type circuitStatus struct {
	State   weir.Circuit `json:"state"`
	ProbeIn seconds      `json:"probe_seconds"`
}

type limitStatus struct {
	Scope string  `json:"scope"`
	Limit string  `json:"limit"`
	Used  float64 `json:"used"`
}

type partitionStatus struct {
	Partition string         `json:"partition"`
	Hold      seconds        `json:"hold_seconds"`
	Pace      float64        `json:"pace"`
	Circuit   circuitStatus  `json:"circuit"`
	Budgets   []budgetStatus `json:"budgets"`
}

type budgetStatus struct {
	Name      string  `json:"name"`
	Unit      string  `json:"unit"`
	Limit     float64 `json:"limit"`
	Remaining float64 `json:"remaining"`
	Reset     seconds `json:"reset_seconds"`
}

type seconds float64

// toSeconds rounds up to a millisecond. A span that is over is zero.
func toSeconds(d store.Micros) seconds {
	return seconds(math.Ceil(float64(max(d, 0)/store.Millisecond)) / 1000)
}

func describe(s *fleet.State) keyStatus {
	note := policy.Decode[policy.KeyNote](s.Note.Data)
	k := keyStatus{
		Key: s.Key, Granted: s.Granted, Pause: toSeconds(note.Paused - s.Now), Circuit: describeCircuit(note.Circuit, s.Now),
		Replicas: []replicaStatus{}, Limits: []limitStatus{}, Partitions: []partitionStatus{}, now: s.Now,
	}
	for _, r := range s.Replicas {
		k.Waiting += r.Waiting
		k.Replicas = append(k.Replicas, replicaStatus{r.ID, r.Waiting, toSeconds(s.Now - r.Seen)})
	}
	counters := make(map[string]fleet.Counter)
	for _, c := range s.Counters {
		counters[c.Name] = c
		if l, ok := describeLimit(&c); ok {
			k.Limits = append(k.Limits, l)
		}
	}
	for _, p := range s.Partitions {
		k.Partitions = append(k.Partitions, describePartition(&p, counters, s.Now))
	}
	return k
}

func describeCircuit(c policy.Circuit, now store.Micros) circuitStatus {
	switch {
	case c.Until == 0:
		return circuitStatus{State: weir.CircuitClosed}
	case c.Until <= now:
		return circuitStatus{State: weir.CircuitHalfOpen}
	}
	return circuitStatus{weir.CircuitOpen, toSeconds(c.Until - now)}
}

// describeLimit reads a configured limit from its counter, whose name is
// scope/unit/period/algorithm and then any time zone.
func describeLimit(c *fleet.Counter) (limitStatus, bool) {
	parts := strings.SplitN(c.Name, "/", 5)
	if len(parts) < 4 {
		return limitStatus{}, false
	}
	period, err := time.ParseDuration(parts[2])
	l := quota.Limit{Count: int64(c.Count), Unit: parts[1], Period: period}
	if period == 0 {
		l.Algorithm = quota.Concurrent
		parts = parts[:3]
	}
	text := strings.Join(slices.Insert(parts[3:], 0, l.String()), " ")
	return limitStatus{parts[0], text, math.Ceil(c.Used)}, err == nil
}

func describePartition(p *fleet.Partition, counters map[string]fleet.Counter, now store.Micros) partitionStatus {
	note := policy.Decode[policy.Note](p.Note.Data)
	status := partitionStatus{Partition: p.ID, Hold: toSeconds(p.Hold), Circuit: describeCircuit(note.Circuit, now), Budgets: []budgetStatus{}}
	scope := "partition." + p.ID
	if note.Pace.Rate > 0 && !note.Pace.Lapsed(now, p.Seq, false) {
		status.Pace = note.Pace.Rate
	}
	for _, listing := range note.Budgets {
		c := counters[policy.CounterName(scope, listing.Identity)]
		// Past its reset, what was left of a budget says nothing about it.
		if b := policy.Decode[policy.Budget](c.Plan.Data); b.End > now {
			status.Budgets = append(status.Budgets, budgetStatus{
				listing.Name, cmp.Or(listing.Unit, "requests"), b.Limit, math.Floor(b.Left(c.Used)), toSeconds(b.End - now),
			})
		}
	}
	return status
}

// measure sets the rate of each key that an earlier snapshot has too.
func (s *snapshot) measure(earlier *snapshot) {
	before := make(map[string]keyStatus)
	for _, k := range earlier.Keys {
		before[k.Key] = k
	}
	for i, k := range s.Keys {
		if b, ok := before[k.Key]; ok && k.now > b.now && k.Granted >= b.Granted {
			s.Keys[i].Rate = new((k.Granted - b.Granted) / float64((k.now-b.now)/store.Second))
		}
	}
}
