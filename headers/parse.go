package headers

import (
	"net/http"
	"strconv"
	"time"
)

// Parse reports what resp says about rate limits.
func Parse(resp *http.Response, bodyPrefix []byte, now time.Time) Report {
	if resp == nil || resp.StatusCode != http.StatusTooManyRequests {
		return Report{}
	}
	seconds, _ := strconv.ParseUint(resp.Header.Get("Retry-After"), 10, 32)
	return Report{Throttled: true, NotApplied: true, RetryAfter: time.Duration(seconds) * time.Second}
}
