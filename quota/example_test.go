package quota_test

import (
	"encoding/json"
	"flag"
	"fmt"
	"log"

	"github.com/weir/weir/quota"
)

func ExampleParse() {
	for _, text := range []string{"100 requests per minute", "50,000 a day", "90k TPM", "0.5/s", "8 at once", "100/month"} {
		limit, err := quota.Parse(text)
		if err != nil {
			fmt.Println(err)
			continue
		}
		fmt.Println(limit)
	}
	// Output:
	// 100/m
	// 50000/day
	// 90000 tokens/m
	// 1/2s
	// 8 concurrent
	// quota: limit "100/month": months and years vary in length; give the period in days, as in "100/30d"
}

func ExampleLimit_Validate() {
	limit := quota.PerMinute(200)
	limit.Algorithm = quota.SlidingLog
	limit.Burst = 20
	fmt.Println(limit.Validate())
	// Output:
	// quota: invalid limit: a sliding-log limit takes no Burst; drop the burst or use token-bucket
}

func ExampleLimit_UnmarshalText_flag() {
	var limit quota.Limit
	flags := flag.NewFlagSet("export", flag.ExitOnError)
	flags.TextVar(&limit, "limit", quota.PerSecond(10), "the partner's rate limit")
	if err := flags.Parse([]string{"-limit", "5k/hour burst=50"}); err != nil {
		log.Fatal(err)
	}
	fmt.Println(limit)
	// Output: 5000/h burst 50
}

func ExampleLimit_UnmarshalText_json() {
	var contract struct{ Limits []quota.Limit }
	if err := json.Unmarshal([]byte(`{"limits": ["100 a second", "50,000 a day"]}`), &contract); err != nil {
		log.Fatal(err)
	}
	fmt.Println(contract.Limits)
	// Output: [100/s 50000/day]
}
