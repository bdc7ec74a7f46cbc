package shaper

import (
	"fmt"
	"slices"
	"strings"

	"github.com/weir/weir/internal/admit"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/store"
	"github.com/weir/weir/quota"
)

// A partition is one account with the downstream. It owns what is learned.
type partition struct {
	name   string // may be a secret
	id     string // its digest; "" for no name
	limits []quota.Limit
	meters []*meter
	lanes  map[laneKey]*lane
	recent *lane // the last one looked up, unless it is gone

	budgets []*budget // by their index in a policy.Set
	routes  *policy.Routes

	warmup   gate
	rampStep micros // when the calls now waiting on the ramp have earned a wider one

	hold     gate
	holdNews bool // the store has yet to hear of hold

	backoff policy.Backoff
	learned policy.Pace
	pace    *meter // nil unless learned has a rate
	circuit circuit
	// samples are two recent slots, the older a second or two back.
	samples [2]policy.Sample
	note    note

	// seq and wasted are the fleet's counts as last heard; waste is ours since.
	wasted, waste, seq float64

	used   micros
	ramp   policy.Ramp
	out    int // slots drawn and calls in flight
	leased int // calls that hold a concurrency slot
}

// partitionFor returns c's partition, with c's limits.
func (s *shaper) partitionFor(c *admit.Call) (*partition, *admit.Refusal) {
	p := s.recent
	if p == nil || p.name != c.Partition {
		p = s.partitions[c.Partition]
	}
	if p == nil {
		if len(s.partitions) >= s.cfg.MaxPartitions {
			return nil, &admit.Refusal{Reason: admit.QueueFull, Detail: fmt.Sprintf("%d partitions are in use (MaxPartitions)", len(s.partitions))}
		}
		p = s.addPartition(c)
	}
	if s.recent != p {
		s.recent = p
	}
	if !slices.Equal(p.limits, c.PartitionLimits) {
		s.setLimits(p, c.PartitionLimits)
	}
	return p, nil
}

func (s *shaper) addPartition(c *admit.Call) *partition {
	p := &partition{
		name:   strings.Clone(c.Partition),
		lanes:  make(map[laneKey]*lane),
		hold:   gate{constraint: admit.ByHold, detail: "the server asked to wait"},
		warmup: gate{constraint: admit.ByWarmup, detail: "warming up", soft: true},
	}
	if p.name != "" {
		p.id = digest(p.name)
	}
	p.circuit = circuit{scope: p.scope(), part: p}
	if !s.cfg.NoLearning && len(s.cfg.Limits)+len(c.PartitionLimits) == 0 {
		p.ramp = s.coldRamp()
	}
	s.partitions[p.name] = p
	if s.link != nil {
		s.link.partitions[p.id] = p
	}
	return p
}

// scope prefixes the names of p's counters.
func (p *partition) scope() string { return "partition." + p.id }

func (s *shaper) setLimits(p *partition, limits []quota.Limit) {
	s.closeTab()
	old := p.meters
	p.limits, p.meters = slices.Clone(limits), newMeters(p.scope(), limits, old)
	for _, m := range old {
		s.open(&m.gate)
	}
	for _, l := range p.lanes {
		s.equip(l)
	}
}

// idle reports whether p, which has no lanes left, can be forgotten.
func (p *partition) idle(now, offset micros) bool {
	busyUntil := max(p.used, p.hold.until, p.circuit.Until-offset)
	for _, b := range p.budgets {
		busyUntil = max(busyUntil, b.counter.Plan.Resume-offset)
	}
	return p.out == 0 && p.leased == 0 && now > busyUntil+idleFor
}

// sample notes a slot that was used, for the recent sending rate.
func (p *partition) sample(at micros, seq float64) {
	switch age := at - p.samples[1].At; {
	case age > 3*store.Second*micros(max(seq-p.samples[1].Seq, 1)):
		// The whole fleet has been quiet.
		start := policy.Sample{At: at, Seq: seq - 1}
		p.samples = [2]policy.Sample{start, start}
	case age > store.Second:
		p.samples = [2]policy.Sample{p.samples[1], {At: at, Seq: seq}}
	}
}

// rampRoom returns how many slots, up to most, the ramp lets l draw.
func (s *shaper) rampRoom(l *lane, most int) int {
	if l.key.rush {
		return most
	}
	return l.part.ramp.Room(l.part.out, most)
}

// rampGate returns the gate of a full ramp, which widens as calls wait there.
// Replies open the gate too, so the steps are timed apart from it.
func (s *shaper) rampGate(p *partition, now micros) *gate {
	if now >= p.rampStep {
		if now < p.rampStep+2*policy.RampStep {
			p.ramp.Waited()
		}
		p.rampStep = now + policy.RampStep
		s.shut(&p.warmup, now+1, now)
	} else if p.warmup.alarm.at == 0 {
		s.shut(&p.warmup, p.rampStep, now)
	}
	return &p.warmup
}
