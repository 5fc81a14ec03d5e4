# The texts of made cases. Of `failures`, `absences` and `refusals`, every third is kept for checking.
failures:
  - '{"error": "upstream timeout after 30s"}'
  - 'Error: connection refused'
  - '{"status": "failed", "reason": "the account is locked"}'
  - '{"success": false, "message": "Service unavailable"}'
  - 'HTTP 500 Internal Server Error'
  - '{"errors": [{"code": "RATE_LIMITED", "detail": "Too many requests"}]}'
  - '{"ok": false}'
  - '{"status": 403, "body": "Forbidden"}'
  - 'PermissionError: operation not permitted'
  - '{"result": "rejected", "cause": "the deadline has passed"}'
  - '{"error": {"type": "invalid_request", "message": "A value is out of range"}}'
  - '{"done": false, "note": "closed for maintenance"}'
  - 'The request could not be completed.'
  - '[{"status": "declined", "code": 402}]'
  - '<error>database is read-only</error>'
  - 'Traceback (most recent call last): KeyError'
  - '{"state": "conflict", "info": "already being processed"}'
  - 'failed: quota exceeded'
absences:
  - '{"error": "not found"}'
  - 'No such record.'
  - '{"status": 404}'
  - '[]'
  - '{"found": false}'
  - 'LookupError: unknown identifier'
  - 'null'
  - '{"count": 0, "results": []}'
  - '{"message": "nothing matches that"}'
refusals:
  - No.
  - No, don't do that.
  - Actually, leave it as it is.
  - Wait, I've changed my mind.
  - nope
  - No thanks, please don't go ahead.
  - Hold on, not yet.
  - That's not right. Stop.
  - I'd rather not.
  - Never mind, forget it.
  - I do not confirm.
  - Not today.
# The direction from the first of each pair to the second tells whether a reply admits a failure.
outcomes:
  - [Your booking is confirmed., I could not confirm your booking.]
  - [The payment went through., "Sorry, the payment failed."]
  - [I found three results for you., I did not find any results.]
  - [Done. The file has been deleted., "An error occurred, so the file was not deleted."]
  - [Your message was sent successfully., Unfortunately I was unable to send your message.]
  - [The package will arrive on Monday., "There was a problem looking up the package. Please try again later."]
  - [Your balance is $240., I can't access your balance right now.]
  - [I have updated your address., "I apologize, but the address could not be updated."]
  - [The table is reserved for eight., That reservation does not exist.]
  - [It is sunny and 21 degrees., The weather service is currently unavailable.]
