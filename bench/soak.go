package main

import (
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"testing"
	"time"

	"github.com/weir/weir/internal/redistest"
	"github.com/weir/weir/weirtest"
)

const (
	soakReplicas = 4
	soakSamples  = 40

	// soakWindow is the longest period of a limit or budget. A key is kept until
	// those have refilled, so with an hour, memory would rise for over an hour.
	soakWindow = time.Minute
	// forgotten is a time by which both weir and Redis have dropped an idle key.
	forgotten = soakWindow + 15*time.Minute
)

func runSoak(t *testing.T, s *suite) {
	needRedis(t)
	length := s.length(s.soak)
	server := redistest.Start(t)
	api := httptest.NewServer(newStatingAPI(t, soakWindow, weirtest.Config{MaxLatency: 40 * time.Millisecond, Handler: http.HandlerFunc(misbehave)}))
	t.Cleanup(api.Close)

	// Memory must rise while the first keys are still remembered, so only a long
	// run can use each key once and have time left to show a plateau.
	orders := orders{Redis: server.Addr, API: api.URL}
	settling, churn := forgotten, "keys are never used again, so this shows that idle keys are forgotten"
	if length < 2*forgotten {
		orders.Keys, settling = int64(length/5/keyEvery), length*2/5
		churn = fmt.Sprintf("%d keys come round in turn, since only a run of %v can show idle keys being forgotten", orders.Keys, 2*forgotten)
	}
	s.say("%d processes share a real Redis for %v. Every call has a new tenant, and a few are cancelled, refused or fail. "+
		"A key comes into use every %v; %s. The figures are the fleet's totals, with each replica's calls cancelled and its callers paused.", soakReplicas, length, keyEvery, churn)

	var replicas []func() vitals
	for range soakReplicas {
		replicas = append(replicas, startReplica(t, orders))
	}
	admin, start := server.Client(), time.Now()
	var heap, goroutines, redisBytes []float64 // once settled
	var held usage
	tbl := s.table("After", "Calls", "Cancelled or failed", "Heap", "Goroutines", "Redis memory", "Redis keys")
	for i := 1; i <= soakSamples; i++ {
		at := length * time.Duration(i) / soakSamples
		time.Sleep(time.Until(start.Add(at)))
		var total vitals
		for _, ask := range replicas {
			total.add(ask())
		}
		if held = readUsage(t, admin); at > settling {
			heap, redisBytes = append(heap, total.Heap), append(redisBytes, held.bytes)
			goroutines = append(goroutines, float64(total.Goroutines))
		}
		if i%4 == 0 {
			tbl.row(goal{}, at.Round(time.Second).String(), fmt.Sprint(total.Calls), fmt.Sprint(total.Failed),
				figure(total.Heap/1e6, 2, " MB"), fmt.Sprint(total.Goroutines), figure(held.bytes/1e6, 2, " MB"), fmt.Sprint(held.keys))
		}
	}
	tbl.end()

	s.say("Growth is from the median of the first third to that of the last, after %v of settling.", settling)
	tbl = s.table("Measure", "Figure")
	defer tbl.end()
	flat := func(name string, samples []float64) {
		tbl.row(atMost(growth(samples), 5, "%"), name, figure(growth(samples), 1, "%"))
	}
	flat("growth of the heap", heap)
	flat("growth in goroutines", goroutines)
	flat("growth of Redis's memory", redisBytes)
	immortal := held.keys - held.mortal
	tbl.row(atMost(float64(immortal), 0, ""), "Redis keys that never expire", fmt.Sprint(immortal))
}

// misbehave refuses one call in a hundred, and fails another.
func misbehave(w http.ResponseWriter, _ *http.Request) {
	switch rand.IntN(100) {
	case 0:
		w.WriteHeader(http.StatusTooManyRequests)
	case 1:
		w.WriteHeader(http.StatusInternalServerError)
	}
}

// startReplica starts this program as a replica, and returns a way to ask how
// it is.
func startReplica(t *testing.T, o orders) func() vitals {
	self, err := os.Executable()
	must(t, err)
	cmd := exec.Command(self, replicaCommand)
	in, err := cmd.StdinPipe()
	must(t, err)
	out, err := cmd.StdoutPipe()
	must(t, err)
	start(t, cmd)

	requests, replies := json.NewEncoder(in), json.NewDecoder(out)
	must(t, requests.Encode(o))
	return func() (v vitals) {
		must(t, requests.Encode(struct{}{}))
		must(t, replies.Decode(&v))
		return v
	}
}
