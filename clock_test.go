package weir

import (
	"testing"
	"testing/synctest"
	"time"
)

func TestClockKeepsTimeAndRenewsItsMark(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var c clock
		for range 10 {
			if got, want := c.now(), time.Now(); !got.Equal(want) {
				t.Fatalf("now() = %v, want %v", got, want)
			}
			if age := time.Since(*c.mark.Load()); age >= time.Second {
				t.Fatalf("the wall clock was last read %v ago", age)
			}
			time.Sleep(333 * time.Millisecond)
		}
	})
}
