package headers

import "time"

// A dialect is a header that the general rules would misread. Its name must
// contain one of the stems.
type dialect struct {
	header string

	// readAs is a name that says, in the general vocabulary, what the header
	// means. If it is empty the header states no budget.
	readAs string

	// isolating lists the values that put a refusal down to something other
	// than the caller's rate.
	isolating []string
}

var dialects = []dialect{
	// Amazon's Selling Partner API states a rate, not a count.
	{header: "X-Amzn-RateLimit-Limit", readAs: "X-Amzn-RateLimit-Limit-Second"},

	{header: "X-RateLimit-Scope", isolating: []string{"shared"}},  // Discord
	{header: "X-Rate-Limit-Type", isolating: []string{"service"}}, // Riot
	{header: "Stripe-Rate-Limited-Reason", isolating: []string{"endpoint-concurrency", "resource-specific"}},
}

// A phrase is text in an error body that tells what kind of refusal it is.
type phrase struct {
	text    string // lower-case letters only; see cutPhrase
	verdict verdict
	wait    time.Duration // what the vendor asks for when the reply names no time
}

// The caps are error codes, never prose: messages about passing limits also
// speak of quotas, plans and billing.
var phrases = []phrase{
	{text: "ratelimitexceeded", verdict: slowDown},
	{text: "ratelimitreached", verdict: slowDown},
	{text: "ratelimited", verdict: slowDown},
	{text: "rateexceeded", verdict: slowDown},
	{text: "requestlimitexceeded", verdict: slowDown},
	{text: "toomanyrequests", verdict: slowDown},
	{text: "throttled", verdict: slowDown},
	{text: "throttlingexception", verdict: slowDown},
	{text: "secondaryratelimit", verdict: slowDown, wait: time.Minute}, // GitHub
	{text: "abusedetection", verdict: slowDown, wait: time.Minute},     // GitHub's older wording

	{text: "insufficientquota", verdict: capped},    // OpenAI
	{text: "spendlimitreached", verdict: capped},    // Anthropic
	{text: "usagecapexceeded", verdict: capped},     // X
	{text: "billinglimitexceeded", verdict: capped}, // Airtable

	{text: "locktimeout", verdict: locked},                         // Stripe
	{text: "retryableerrorduetoanotheroperation", verdict: locked}, // Azure
}

// waitKeys are the keys in an error body whose value is a wait.
var waitKeys = []struct {
	text string
	unit time.Duration
}{
	{"retryafter", time.Second}, // Discord, Telegram
	{"retryafterseconds", time.Second},
	{"retryafterms", time.Millisecond},
	{"retrydelay", time.Second}, // Google
}

func findDialect(key string) *dialect {
	for i := range dialects {
		if is(key, dialects[i].header) {
			return &dialects[i]
		}
	}
	return nil
}

func (d *dialect) isolates(lines []string) bool {
	for _, value := range d.isolating {
		if is(clean(lines[0]), value) {
			return true
		}
	}
	return false
}
