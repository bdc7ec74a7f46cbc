package weir

import (
	"sync/atomic"
	"time"
)

// A clock tells the time at half the cost of [time.Now], which reads both the
// wall clock and the monotonic one. It notices a step of the wall clock within
// a second. The zero value is ready, and safe for concurrent use.
type clock struct {
	mark atomic.Pointer[time.Time]
}

func (c *clock) now() time.Time {
	if mark := c.mark.Load(); mark != nil {
		if since := time.Since(*mark); since < time.Second {
			return mark.Add(since)
		}
	}
	now := time.Now()
	c.mark.Store(&now)
	return now
}
