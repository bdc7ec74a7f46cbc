package weirtest_test

import (
	"maps"
	"net/http"
	"testing"
	"testing/synctest"
	"time"

	"github.com/weir/weir/weirtest"
)

type fields = map[string]string

// wantHeaders checks that header holds a Date, the wanted fields and no others.
func wantHeaders(t *testing.T, header http.Header, want fields) {
	t.Helper()
	same := len(header) == len(want)+1 && header.Get("Date") != ""
	for name, value := range want {
		same = same && header.Get(name) == value
	}
	if !same {
		t.Errorf("headers = %v, want a Date and %v", header, want)
	}
}

// Each case makes one call 10.25 s into a minute, and a second that is refused.
func TestDialects(t *testing.T) {
	for dialect, want := range map[weirtest.Dialect]fields{
		weirtest.Bare:            {},
		weirtest.RetryAfter:      {},
		weirtest.XRateLimitEpoch: {"X-RateLimit-Limit": "1", "X-RateLimit-Remaining": "0", "X-RateLimit-Reset": "946684860"},
		weirtest.XRateLimitDelta: {"X-RateLimit-Limit": "1", "X-RateLimit-Remaining": "0", "X-RateLimit-Reset": "50"},
		weirtest.OpenAI:          {"x-ratelimit-limit-requests": "1", "x-ratelimit-remaining-requests": "0", "x-ratelimit-reset-requests": "49.75s"},
		weirtest.IETF:            {"RateLimit-Policy": `"rule0";q=1;w=60`, "RateLimit": `"rule0";r=0;t=50`},
	} {
		synctest.Test(t, func(t *testing.T) {
			api := withRules(t, weirtest.Rule{Limit: 1, Window: time.Minute, Dialect: dialect})
			time.Sleep(10250 * ms)
			_, header := get(t, api)
			wantHeaders(t, header, want)

			refused := maps.Clone(want)
			if dialect != weirtest.Bare {
				refused["Retry-After"] = "50"
			}
			_, header = get(t, api)
			wantHeaders(t, header, refused)
		})
	}
}

// Each case makes calls 10 s and 15 s into a minute, under a limit of 7 a minute.
func TestResetOfEachAlgorithm(t *testing.T) {
	for algorithm, want := range map[weirtest.Algorithm]struct{ reset, full string }{
		weirtest.FixedWindow:    {"45", "45s"},
		weirtest.SlidingLog:     {"55", "1m0s"},
		weirtest.SlidingCounter: {"45", "1m45s"},
		weirtest.TokenBucket:    {"13", "12.143s"},
		weirtest.LeakyBucket:    {"4", "3.572s"}, // refuses the second call
	} {
		synctest.Test(t, func(t *testing.T) {
			api := withRules(t,
				weirtest.Rule{Limit: 7, Window: time.Minute, Algorithm: algorithm, Dialect: weirtest.XRateLimitDelta},
				weirtest.Rule{Limit: 7, Window: time.Minute, Algorithm: algorithm, Dialect: weirtest.OpenAI})
			time.Sleep(10 * time.Second)
			get(t, api)
			time.Sleep(5 * time.Second)
			_, h := get(t, api)
			if reset, full := h.Get("X-RateLimit-Reset"), h.Get("X-RateLimit-Reset-Requests"); reset != want.reset || full != want.full {
				t.Errorf("algorithm %d: reset %s, full in %s; want %v", algorithm, reset, full, want)
			}
		})
	}
}

func TestRefusalUnderSeveralRules(t *testing.T) {
	hourly := func(limit int64, d weirtest.Dialect) weirtest.Rule {
		return weirtest.Rule{Limit: limit, Window: time.Hour, Dialect: d}
	}
	for name, tc := range map[string]struct {
		rules []weirtest.Rule
		want  fields
	}{
		"a hidden rule leaves budget to spare": {
			[]weirtest.Rule{hourly(50, weirtest.XRateLimitDelta), {Limit: 2}},
			fields{"X-RateLimit-Limit": "50", "X-RateLimit-Remaining": "48", "X-RateLimit-Reset": "3600"},
		},
		"the tighter rule speaks": {
			[]weirtest.Rule{hourly(50, weirtest.XRateLimitDelta), {Limit: 2, Dialect: weirtest.XRateLimitDelta}},
			fields{"X-RateLimit-Limit": "2", "X-RateLimit-Remaining": "0", "X-RateLimit-Reset": "1", "Retry-After": "1"},
		},
		"of two spent rules the longer speaks": {
			[]weirtest.Rule{{Limit: 2, Dialect: weirtest.XRateLimitDelta}, hourly(2, weirtest.XRateLimitDelta)},
			fields{"X-RateLimit-Limit": "2", "X-RateLimit-Remaining": "0", "X-RateLimit-Reset": "3600", "Retry-After": "3600"},
		},
		"the IETF fields list all": {
			[]weirtest.Rule{hourly(50, weirtest.IETF), {Limit: 2, Dialect: weirtest.IETF}},
			fields{"RateLimit-Policy": `"rule0";q=50;w=3600, "rule1";q=2;w=1`, "RateLimit": `"rule0";r=48;t=3600, "rule1";r=0;t=1`, "Retry-After": "1"},
		},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				_, header := exhaust(t, withRules(t, tc.rules...))
				wantHeaders(t, header, tc.want)
			})
		})
	}
}

func TestClockOffset(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		api := newAPI(t, weirtest.Config{
			Rules:       []weirtest.Rule{{Limit: 1, Window: time.Minute, Dialect: weirtest.XRateLimitEpoch}},
			ClockOffset: -70 * time.Second,
		})
		for _, want := range []struct{ date, reset string }{
			{"Fri, 31 Dec 1999 23:58:50 GMT", "946684740"},
			{"Fri, 31 Dec 1999 23:59:00 GMT", "946684800"},
		} {
			status, h := get(t, api)
			if status != http.StatusOK || h.Get("Date") != want.date || h.Get("X-RateLimit-Reset") != want.reset {
				t.Errorf("got %d with %v, want 200 with %v", status, h, want)
			}
			time.Sleep(10 * time.Second)
		}
		if ago := time.Since(api.Calls()[0].Time); ago != 20*time.Second {
			t.Errorf("the first call is logged %v ago, want 20s on the caller's clock", ago)
		}
	})
}
