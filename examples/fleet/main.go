// Fleet starts several processes that share one quota through Redis, aims them
// all at an embedded rate-limited API, and shows what each one got:
//
//	go run ./examples/fleet
//	go run ./examples/fleet -replicas 8 -redis redis://localhost:6379
//
// Without -redis it uses an embedded Redis. All that a replica does is in
// replica.go.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"github.com/alicebob/miniredis/v2"

	"github.com/weir/weir/weirtest"
)

const (
	rate        = 50 // calls a second that the API allows the whole fleet
	maxReplicas = 32
)

type options struct {
	replicas int
	length   time.Duration
	redisURL string
}

func main() {
	if err := run(); err != nil {
		fmt.Fprintln(os.Stderr, "fleet:", err)
		os.Exit(1)
	}
}

func run() error {
	if api := os.Getenv(apiVar); api != "" {
		return runReplica(api, os.Getenv(redisVar))
	}
	var opts options
	flag.IntVar(&opts.replicas, "replicas", 4, "how many `processes` to start")
	flag.DurationVar(&opts.length, "for", 5*time.Second, "how long to measure")
	flag.StringVar(&opts.redisURL, "redis", "", "use the Redis at this `URL` instead of an embedded one")
	flag.Parse()
	switch {
	case flag.NArg() > 0:
		return errors.New("unexpected argument: give a URL with -redis")
	case opts.replicas < 1 || opts.replicas > maxReplicas:
		return fmt.Errorf("-replicas is %d: it must be from 1 to %d", opts.replicas, maxReplicas)
	case opts.length < time.Second:
		return fmt.Errorf("-for is %v: it must be at least 1s", opts.length)
	}

	fmt.Printf("\n  %d processes, each as busy as it can be, share %d calls a second for %v\n\n", opts.replicas, rate, opts.length)
	r, err := runFleet(opts)
	if err != nil {
		return err
	}
	r.print(os.Stdout)
	return nil
}

// A result is what the API saw.
type result struct {
	pids     []int
	accepted []int64 // by replica, while measuring
	elapsed  time.Duration
	refused  int64 // from start to end
}

func runFleet(opts options) (r result, err error) {
	if opts.redisURL == "" {
		embedded, err := miniredis.Run()
		if err != nil {
			return r, err
		}
		defer embedded.Close()
		opts.redisURL = "redis://" + embedded.Addr()
	} else if err := ping(opts.redisURL); err != nil {
		return r, fmt.Errorf("-redis: %w", err)
	}

	// Each replica calls a path of its own, so that the API can tell them apart.
	mux, counts := http.NewServeMux(), make([]atomic.Int64, opts.replicas)
	for i := range counts {
		mux.HandleFunc("/"+strconv.Itoa(i), func(http.ResponseWriter, *http.Request) { counts[i].Add(1) })
	}
	api, err := weirtest.New(weirtest.Config{
		Rules:      []weirtest.Rule{{Limit: rate, Algorithm: weirtest.TokenBucket, Burst: 10}},
		MinLatency: 10 * time.Millisecond,
		Handler:    mux,
	})
	if err != nil {
		return r, err
	}
	server := httptest.NewServer(api)
	defer server.Close()

	for i := range counts {
		pid, stop, startErr := startReplica(server.URL+"/"+strconv.Itoa(i), opts.redisURL)
		if startErr != nil {
			return r, startErr
		}
		defer func() { err = errors.Join(err, stop()) }()
		r.pids = append(r.pids, pid)
	}
	if err := awaitCalls(counts); err != nil {
		return r, err
	}

	start := time.Now()
	for i := range counts {
		counts[i].Store(0)
	}
	time.Sleep(opts.length)
	for i := range counts {
		r.accepted = append(r.accepted, counts[i].Load())
	}
	r.elapsed, r.refused = time.Since(start), api.Tally().Refused
	return r, nil
}

// startReplica runs this program again, as a replica.
func startReplica(api, redisURL string) (pid int, stop func() error, err error) {
	self, err := os.Executable()
	if err != nil {
		return 0, nil, err
	}
	cmd := exec.Command(self)
	// Unlike its arguments, a process's environment is not for all to see.
	cmd.Env = append(os.Environ(), apiVar+"="+api, redisVar+"="+redisURL)
	cmd.Stderr = os.Stderr
	stdin, err := cmd.StdinPipe()
	if err != nil {
		return 0, nil, err
	}
	if err := cmd.Start(); err != nil {
		return 0, nil, err
	}
	return cmd.Process.Pid, func() error { return errors.Join(stdin.Close(), cmd.Wait()) }, nil
}

// awaitCalls waits until every replica has been heard from.
func awaitCalls(counts []atomic.Int64) error {
	deadline := time.Now().Add(30 * time.Second)
	for i := range counts {
		for counts[i].Load() == 0 {
			if time.Now().After(deadline) {
				return fmt.Errorf("replica %d has made no call", i+1)
			}
			time.Sleep(10 * time.Millisecond)
		}
	}
	return nil
}

// ping is there because weir itself carries on without Redis, which would hide
// a mistyped address.
func ping(redisURL string) error {
	rdb, err := dial(redisURL)
	if err != nil {
		return err
	}
	defer rdb.Close()
	ctx, cancel := context.WithTimeout(context.Background(), 5*time.Second)
	defer cancel()
	return rdb.Ping(ctx).Err()
}

func (r result) total() (calls int64) {
	for _, n := range r.accepted {
		calls += n
	}
	return calls
}

func (r result) print(w io.Writer) {
	const barWidth = 36
	total := float64(max(r.total(), 1))
	row := func(name string, calls int64) {
		share := float64(calls) / total
		fmt.Fprintf(w, "  %-12s %6d %7.1f/s %5.0f%%  %s\n",
			name, calls, float64(calls)/r.elapsed.Seconds(), 100*share, strings.Repeat("█", int(share*barWidth+0.5)))
	}
	fmt.Fprintf(w, "  %-12s %6s %9s %6s\n", "process", "calls", "pace", "share")
	for i, pid := range r.pids {
		row(fmt.Sprint("pid ", pid), r.accepted[i])
	}
	row("total", r.total())
	fmt.Fprintf(w, "\n  The fleet used %.0f%% of the limit, and the API refused %d of its calls.\n\n",
		100*float64(r.total())/(rate*r.elapsed.Seconds()), r.refused)
}
