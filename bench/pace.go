package main

import (
	"net/http"
	"strconv"
	"testing"
	"time"
)

func runPace(t *testing.T, s *suite) {
	length := s.length(5 * time.Second)
	s.say("%d busy callers for %v over a base that does nothing, told a limit.", busyCallers, length)
	tbl := s.table("Limit a second", "Client", "Of the limit", "Busiest second")
	defer tbl.end()
	for _, limit := range []int{100, 10_000, 100_000} {
		for _, c := range []client{weirClient, rateClient, failsafeClient} {
			wrap := func(base http.RoundTripper) http.RoundTripper { return c.wrap(t, base, limit) }
			trial := runTrial(noop, apiURL, length, wrap)
			used := trial.score(float64(limit) * length.Seconds()).used
			g := c.owes(between(used, 98, 100, "%"))
			tbl.row(g, strconv.Itoa(limit), c.name, figure(used, 2, "%"), figure(percent(trial.accepted.busiestSecond(), limit), 1, "%"))
		}
	}
}
