package weir_test

import (
	"net/http"
	"strconv"
	"testing"
	"time"

	"github.com/weir/weir"
)

// Replies that take no time put every call at the same instant.
func TestPaceCallsInQuickSuccessionObeyTheLatestBudget(t *testing.T) {
	const limit, after = 10_000, 4
	for _, before := range []int{100, 1000, 1010} {
		paceAlone(t, func(r *paceRig) {
			left := limit
			r.serve = func(*http.Request) (*http.Response, error) {
				if left--; left == limit-before {
					left = after // another consumer has taken the rest
				}
				reset := time.Minute - r.now().Truncate(time.Second)
				return paceReply(http.StatusOK, "X-RateLimit-Limit", strconv.Itoa(limit),
					"X-RateLimit-Remaining", strconv.Itoa(max(left, 0)), "X-RateLimit-Reset", reset.String()), nil
			}
			r.busy(r.ctx, r.replica(weir.Config{}), "/", 1)
			time.Sleep(59 * time.Second)
			r.between("sent at once", len(r.log().during(0, time.Millisecond)), float64(before), float64(before+after/2))
			r.between("sent in the window", len(r.log()), float64(before+after/2), float64(before+after))
		})
	}
}
