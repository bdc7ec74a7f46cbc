package headers_test

import (
	"fmt"
	"net/http"
	"time"

	"github.com/weir/weir/headers"
)

func ExampleParse() {
	resp := &http.Response{
		StatusCode: http.StatusForbidden,
		Header: http.Header{
			"Date":                  {"Wed, 04 Mar 2026 12:00:00 GMT"},
			"X-Ratelimit-Limit":     {"30"},
			"X-Ratelimit-Remaining": {"0"},
			"X-Ratelimit-Reset":     {"1772625645"},
			"X-Ratelimit-Resource":  {"search"},
		},
	}
	// Our clock is five minutes ahead of the server's, which does no harm.
	now := time.Date(2026, time.March, 4, 12, 5, 0, 0, time.UTC)

	report := headers.Parse(resp, nil, now)
	fmt.Println("throttled:", report.Throttled, "- retry in", report.RetryAfter)
	for _, b := range report.Budgets {
		fmt.Printf("%s: %d of %d %s left\n", b.Name, b.Remaining, b.Limit, b.Unit)
	}
	// Output:
	// throttled: true - retry in 45s
	// search: 0 of 30 requests left
}
