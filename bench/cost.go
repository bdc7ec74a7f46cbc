package main

import (
	"context"
	"io"
	"net/http"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/weir/weir"
)

// unreachable is a limit, in calls a second, that no run comes near.
const unreachable = 1_000_000_000

var (
	bareClient     = client{"base alone", func(_ testing.TB, base http.RoundTripper, _ int) http.RoundTripper { return base }}
	observedClient = client{"weir, observed", weirWith(weir.Config{OnEvent: func(context.Context, weir.Event) {}})}

	costClients = []client{bareClient, weirClient, observedClient, rateClient, stackClient, failsafeClient}
)

// A workload is a way of making calls that never have to wait.
type workload struct {
	name     string
	base     func() http.RoundTripper
	parallel bool
	// weir should take at most this share of the rival's time.
	rival client
	share float64
}

var workloads = []workload{
	{"no headers, serial", func() http.RoundTripper { return noop }, false, stackClient, 0.75},
	{"no headers, parallel", func() http.RoundTripper { return noop }, true, stackClient, 0.75},
	{"20 headers, serial", newBudgetBase, false, failsafeClient, 0.5},
	{"20 headers, parallel", newBudgetBase, true, failsafeClient, 0.5},
}

func runCost(t *testing.T, s *suite) {
	s.say("A GET over a base that does nothing, under a limit that never binds; the 20 headers state a budget. " +
		"Times include the base's and are medians of rounds taken in turn. " +
		"The usual stack is gobreaker, go-retryablehttp and x/time/rate. An observed weir has an OnEvent.")
	tbl := s.table("Workload", "Client", "Time", "Against the rival", "Allocations added")
	defer tbl.end()
	for _, w := range workloads {
		benchmarks := map[string]func(*testing.B){}
		for _, c := range costClients {
			benchmarks[c.name] = w.benchmark(c)
		}
		costs := compare(t, 5, benchmarks)
		for _, c := range costClients {
			share := costs[c.name].nanos / costs[w.rival.name].nanos
			added := costs[c.name].allocs - costs[bareClient.name].allocs
			g := c.owes(atMost(share, w.share, " of "+w.rival.name).and(atMost(added, 3, " allocations")))
			tbl.row(g, w.name, c.name, figure(costs[c.name].nanos, 0, " ns"), figure(share, 2, ""), figure(added, 0, ""))
		}
	}
}

func (w workload) benchmark(c client) func(*testing.B) {
	return func(b *testing.B) {
		transport := c.wrap(b, w.base(), unreachable)
		callWhile := func(more func() bool) {
			req := newGet(context.Background(), apiURL)
			for more() {
				if err := call(transport, req); err != nil {
					b.Error(err)
				}
			}
		}
		b.ReportAllocs()
		if w.parallel {
			b.ResetTimer()
			b.RunParallel(func(pb *testing.PB) { callWhile(pb.Next) })
		} else {
			callWhile(b.Loop)
		}
	}
}

// A cost is what one call takes.
type cost struct{ nanos, allocs float64 }

// compare runs the benchmarks in turn, so that a passing disturbance spares
// none of them, and returns each one's median.
func compare(t *testing.T, rounds int, benchmarks map[string]func(*testing.B)) map[string]cost {
	nanos, allocs := map[string][]float64{}, map[string][]int64{}
	for range rounds {
		for name, benchmark := range benchmarks {
			failed := false
			result := testing.Benchmark(func(b *testing.B) {
				defer func() { failed = failed || b.Failed() }()
				benchmark(b)
			})
			if failed {
				t.Fatalf("the benchmark of %s failed: go test -bench . says why", name)
			}
			nanos[name] = append(nanos[name], ratio(result.T, result.N))
			allocs[name] = append(allocs[name], result.AllocsPerOp())
		}
	}
	costs := map[string]cost{}
	for name := range benchmarks {
		costs[name] = cost{median(nanos[name]), median(allocs[name])}
	}
	return costs
}

// A budgetBase answers like a large public API, with a budget that counts down.
// Its headers are recycled, since building them would outweigh what is measured.
type budgetBase struct {
	used    atomic.Int64
	replies sync.Pool // of *budgetReply
}

// A budgetReply is a set of headers, and the empty body that gives them back.
type budgetReply struct {
	base      *budgetBase
	header    http.Header
	remaining []string // the value in header
}

func newBudgetBase() http.RoundTripper {
	now := time.Now()
	header := http.Header{
		"Access-Control-Allow-Origin":   {"*"},
		"Access-Control-Expose-Headers": {"ETag, Link, Location, Retry-After, X-RateLimit-Limit, X-RateLimit-Remaining"},
		"Cache-Control":                 {"private, max-age=60, s-maxage=60"},
		"Content-Security-Policy":       {"default-src 'none'"},
		"Content-Type":                  {"application/json; charset=utf-8"},
		"Date":                          {now.UTC().Format(http.TimeFormat)},
		"Etag":                          {`W/"5c1f0a7be3d94b62"`},
		"Last-Modified":                 {now.Add(-time.Hour).UTC().Format(http.TimeFormat)},
		"Referrer-Policy":               {"origin-when-cross-origin"},
		"Server":                        {"api"},
		"Strict-Transport-Security":     {"max-age=31536000; includeSubdomains"},
		"Vary":                          {"Accept, Authorization, Accept-Encoding"},
		"X-Api-Version":                 {"2"},
		"X-Content-Type-Options":        {"nosniff"},
		"X-Frame-Options":               {"deny"},
		"X-Request-Id":                  {"7d3e1c52-90ab-4f6e-8a14-2b5c6d7e8f90"},
		"X-Ratelimit-Limit":             {strconv.Itoa(unreachable)},
		"X-Ratelimit-Remaining":         {""},
		"X-Ratelimit-Reset":             {strconv.FormatInt(now.Add(30*time.Minute).Unix(), 10)},
		"X-Ratelimit-Resource":          {"core"},
	}
	b := &budgetBase{}
	b.replies.New = func() any {
		own := header.Clone()
		return &budgetReply{b, own, own["X-Ratelimit-Remaining"]}
	}
	return b
}

func (b *budgetBase) RoundTrip(req *http.Request) (*http.Response, error) {
	reply := b.replies.Get().(*budgetReply)
	reply.remaining[0] = strconv.FormatInt(unreachable-b.used.Add(1), 10)
	return &http.Response{StatusCode: http.StatusOK, Header: reply.header, Body: reply, Request: req}, nil
}

func (*budgetReply) Read([]byte) (int, error) { return 0, io.EOF }

func (r *budgetReply) Close() error {
	r.base.replies.Put(r)
	return nil
}
