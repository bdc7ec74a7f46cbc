package main

import (
	"net/http"
	"testing"
	"testing/synctest"
	"time"

	"github.com/weir/weir/weirtest"
)

// A mystery is a server whose limit the client is not told.
type mystery struct {
	name          string
	rule          weirtest.Rule
	length        time.Duration
	used, refused float64 // weir's targets, in percent
}

// Virtual time starts at midnight, so these windows start with the run.
var mysteries = []mystery{
	{"fixed window, X-RateLimit-*", weirtest.Rule{Limit: 1500, Window: 30 * time.Second, Dialect: weirtest.XRateLimitEpoch}, 10 * time.Minute, 98, 0.1},
	{"token bucket, time until full", weirtest.Rule{Limit: 500, Window: 10 * time.Second, Algorithm: weirtest.TokenBucket, Dialect: weirtest.OpenAI}, 10 * time.Minute, 97, 0.1},
	{"sliding log, IETF fields", weirtest.Rule{Limit: 1500, Window: 30 * time.Second, Algorithm: weirtest.SlidingLog, Dialect: weirtest.IETF}, 10 * time.Minute, 97, 0.1},
	{"token bucket, bare 429", weirtest.Rule{Limit: 50, Window: time.Second, Algorithm: weirtest.TokenBucket}, 10 * time.Minute, 95, 1},
	{"window of 1 s, bare 429", weirtest.Rule{Limit: 50, Window: time.Second}, 10 * time.Minute, 90, 1},
	{"fixed window, Retry-After", weirtest.Rule{Limit: 600, Window: 30 * time.Second, Dialect: weirtest.RetryAfter}, 30 * time.Minute, 93, 1},
}

func runLearn(t *testing.T, s *suite) {
	s.say("%d busy callers from a cold start, on virtual time, against weirtest with 20 to 60 ms of latency. "+
		"Each server allows 50 calls a second for %v, except that the last allows 20 for %v. "+
		"No client is told the limit, so x/time/rate has no part. A caller pauses for a second after a failed call.",
		busyCallers, s.length(mysteries[0].length), s.length(mysteries[len(mysteries)-1].length))
	scores := make([][]score, len(untold)) // by client, then by server
	tbl := s.scoreTable()
	for _, m := range mysteries {
		m.length = s.length(m.length)
		for i, c := range untold {
			score := m.solve(t, c)
			scores[i] = append(scores[i], score)
			g := c.owes(score.against(m.used, m.refused).and(atMost(score.failed, 0.01, "% failed")))
			tbl.scoreRow(g, m.name, c, score)
		}
	}
	tbl.end()
	if s.chart != "" && !s.short {
		must(t, drawChart(s.chart, scores))
	}
}

func (m mystery) solve(t *testing.T, c client) (s score) {
	synctest.Test(t, func(t *testing.T) {
		api, err := weirtest.New(weirtest.Config{
			Rules:      []weirtest.Rule{m.rule},
			MinLatency: 20 * time.Millisecond, MaxLatency: 60 * time.Millisecond,
			LogSize: -1,
		})
		must(t, err)
		wrap := func(base http.RoundTripper) http.RoundTripper { return c.wrap(t, base, 0) }
		s = runTrial(api, apiURL, m.length, wrap).score(m.capacity())
	})
	return s
}

// capacity returns the most calls that the server would accept in the run.
func (m mystery) capacity() float64 {
	windows := ratio(m.length, m.rule.Window)
	if m.rule.Algorithm == weirtest.TokenBucket {
		windows++ // It starts full.
	}
	return windows * float64(m.rule.Limit)
}
