package main

import (
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/weir/weir/internal/redistest"
)

// A fault is something that happens to Redis under a busy fleet.
type fault struct {
	name string
	// setup starts Redis. Its strike may take the given time to undo the harm.
	setup func(t *testing.T) (connect func() *redis.Client, strike func(time.Duration))
}

var faults = []fault{
	{"killed", onServer((*redistest.Server).Kill, nil)},
	{"killed, and back empty later", onServer((*redistest.Server).Kill, (*redistest.Server).Restart)},
	{"frozen, and thawed later", onServer((*redistest.Server).Freeze, (*redistest.Server).Thaw)},
	{"flushed", onServer((*redistest.Server).Flush, nil)},
	{"restarted empty", onServer((*redistest.Server).Restart, nil)},
	{"failed over by Sentinel", func(t *testing.T) (func() *redis.Client, func(time.Duration)) {
		set := redistest.StartSentinel(t)
		return set.Client, func(time.Duration) { set.Master.Kill() }
	}},
}

func onServer(harm, heal func(*redistest.Server)) func(*testing.T) (func() *redis.Client, func(time.Duration)) {
	return func(t *testing.T) (func() *redis.Client, func(time.Duration)) {
		server := redistest.Start(t)
		return server.Client, func(lasting time.Duration) {
			if harm(server); heal != nil {
				time.Sleep(lasting)
				heal(server)
			}
		}
	}
}

// An ordeal is how a fleet came through a fault. Rates are in percent of its
// limit.
type ordeal struct {
	overall, quietest, busiest float64
	failed                     int
	noticed                    int64
}

func reportOutages(t *testing.T, s *suite) {
	// However short the outage, the run must go on until the fleet is back.
	outage, recovery := s.length(10*time.Second), 6*time.Second
	s.say("8 × 32 callers at 200/s, from a second before the fault to %v after it; \"later\" is %v. "+
		"The quietest and busiest seconds may start anywhere.", outage+recovery, outage)
	ordeals := make([]*ordeal, len(faults))
	var runs sync.WaitGroup
	for i, f := range faults {
		runs.Go(func() { t.Run(f.name, func(t *testing.T) { ordeals[i] = f.endure(t, outage, recovery) }) })
	}
	runs.Wait()

	tbl := s.table("Redis is", "Outages noticed", "Overall", "Quietest second", "Busiest second", "Calls failed")
	defer tbl.end()
	for i, o := range ordeals {
		if o != nil {
			g := atLeast(o.quietest, 90, "%").and(atMost(o.busiest, 110, "%")).and(atMost(float64(o.failed), 0, " failed"))
			tbl.row(g, faults[i].name, strconv.FormatInt(o.noticed, 10),
				figure(o.overall, 1, "%"), figure(o.quietest, 1, "%"), figure(o.busiest, 1, "%"), strconv.Itoa(o.failed))
		}
	}
}

func (f fault) endure(t *testing.T, outage, recovery time.Duration) *ordeal {
	connect, strike := f.setup(t)
	run := standardFleet.start(t, connect)
	time.Sleep(3 * warmup)
	start, length := time.Now(), time.Second+outage+recovery
	time.Sleep(time.Second)
	strike(outage)
	time.Sleep(time.Until(start.Add(length)))
	seen, byReplica := run.stop()

	sent, limit := merge(byReplica).within(start, length), standardFleet.limit
	return &ordeal{
		overall:  percent(len(sent), float64(limit)*length.Seconds()),
		quietest: percent(sent.quietestSecond(start, start.Add(length)), limit),
		busiest:  percent(sent.busiestSecond(), limit),
		failed:   seen.failed,
		noticed:  run.outages.Load(),
	}
}
