package retry_test

import (
	"math"
	"reflect"
	"strings"
	"testing"
	"time"

	"github.com/weir/weir/retry"
)

func TestValidateNamesTheField(t *testing.T) {
	for want, p := range map[string]retry.Policy{
		"MaxAttempts is -1":                   {MaxAttempts: -1},
		"BaseDelay is -1ns":                   {BaseDelay: -1},
		"MaxDelay is 25h":                     {MaxDelay: 25 * time.Hour},
		"MaxDelay is 1s; it must be at least": {BaseDelay: time.Minute, MaxDelay: time.Second},
		"AttemptTimeout is -1ns":              {AttemptTimeout: -1},
		`GenerateIdempotencyHeader is "Key:"`: {GenerateIdempotencyHeader: "Key:"},
		`IdempotencyHeaders[1] is "My Key"`:   {IdempotencyHeaders: []string{"My-Key", "My Key"}},
	} {
		if err := p.Validate(); err == nil || !strings.HasPrefix(err.Error(), want) {
			t.Errorf("got %v, want an error that begins %q", err, want)
		}
	}
}

func TestDefaults(t *testing.T) {
	want := retry.Policy{MaxAttempts: 4, BaseDelay: 500 * time.Millisecond, MaxDelay: 30 * time.Second, MaxBodyBuffer: 1 << 20, Budget: 100}
	if got := (retry.Policy{}).Resolved(); !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v, want %+v", got, want)
	}
	for _, p := range []retry.Policy{{MaxDelay: 1}, {BaseDelay: time.Hour}, {BaseDelay: 24 * time.Hour}} {
		if err := p.Resolved().Validate(); err != nil {
			t.Errorf("the defaults of %+v are invalid: %v", p, err)
		}
	}
}

func TestBackoffDoublesWithJitterUpToMaxDelay(t *testing.T) {
	p := retry.Policy{BaseDelay: time.Second, MaxDelay: 30 * time.Second}
	for attempt, seconds := range map[int]time.Duration{-1: 1, 1: 1, 2: 2, 3: 4, 5: 16, 6: 20, math.MaxInt: 20} {
		mean := seconds * time.Second
		least, most := time.Hour, time.Duration(0)
		for range 500 {
			d := p.Backoff(attempt)
			least, most = min(least, d), max(most, d)
		}
		if least < mean/2 || most > mean*3/2 || most-least < mean/2 {
			t.Errorf("after attempt %d the waits range from %v to %v, want them spread around %v", attempt, least, most, mean)
		}
	}
}
